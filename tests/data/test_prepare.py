"""`prepare`: from text to shards, and the checks of both."""

import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.harness import contents, flip_a_bit, manyheads, pairs_in, refused, small_blocks, stored_pairs, write_pairs
from webdataset import WebDataset

from manyheads.data import shards
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.data.corpora.text import read_lines
from manyheads.data.manifest import Manifest
from manyheads.data.prepare import shuffle
from manyheads.data.tokenizers.base import UNK
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.errors import Damaged

DATA = Path("data")


def test_shards_hold_every_pair_shuffled_and_are_plain_webdataset(project):
    manyheads("prepare", project, before=small_blocks)
    original = pairs_in("train")
    assert sorted(stored_pairs()) == sorted(original)
    assert sum(a == b for a, b in zip(stored_pairs(), original, strict=True)) < 10
    samples = list(WebDataset(sorted(map(str, DATA.glob("*.tar"))), shardshuffle=False))
    assert len(list(DATA.glob("*.tar"))) == 3
    assert sum(len(np.load(io.BytesIO(sample["lengths.npy"]))) for sample in samples) == 200


@pytest.mark.parametrize("vocab_type", ["bpe", "unigram"])
def test_the_same_text_gives_the_same_bytes_anywhere_and_with_any_count_of_buckets(project, vocab_type):
    settings = (f"data.vocab_type={vocab_type}", "data.vocab_size=380")
    manyheads("prepare", project, *settings)
    Path("elsewhere").mkdir()
    for path in Path().glob("*.*"):
        shutil.copy(path, "elsewhere")
    manyheads("prepare", "elsewhere/small.yaml", *settings, before=lambda: setattr(shuffle, "_BUCKET_BYTES", 5000))
    assert contents("elsewhere/data") == contents("data")


def test_only_a_line_feed_ends_a_line_and_no_character_is_rewritten(project):
    odd = [("a\u2028b\x85c\x0cd", "e\tf\rg"), ("12 m² Ü", "你好\uff0c世界"), ("", "empty"), ("long " * 300, "too long")]
    write_pairs(Path("train"), [*odd, *pairs_in("train")])
    manyheads("prepare", project)
    assert {("a b c d", "e f g"), odd[1]} < set(stored_pairs())
    assert Manifest.of(DATA).examples == 202
    tokenizer = SentencePiece(DATA / "tokenizer.model")
    (unseen,) = tokenizer.encode(["🙂 ק"])
    assert UNK not in unseen
    assert tokenizer.decode(unseen) == "🙂 ק"
    assert "\n" not in tokenizer.decode([*unseen, 4 + ord("\n"), *unseen])


def append(name, content):
    return lambda: Path(name).write_bytes(Path(name).read_bytes() + content)


@pytest.mark.parametrize(
    ("spoil", "overrides", "words"),
    [
        (Path("train.de").unlink, [], ["data.train.0", "no file", "train.de"]),
        (Path("test.en").unlink, [], ["data.test.held-out", "test.en"]),
        (append("train.de", b"one\nmore\n"), [], ["train.en has 200 lines", "train.de has 202 lines"]),
        (append("test.en", b"more\n"), [], ["test.en has 31 lines", "test.de has 30 lines"]),
        (append("valid.de", b"gr\xfcn\n"), [], ["valid.de, line 8", "0xfc", "UTF-8"]),
        (
            lambda: Path("train.en").write_bytes(gzip.compress(b"a\n" * 200)[:-9]),
            [],
            ["train.en", "damaged or cut short"],
        ),
        (lambda: write_pairs(Path("train"), [("a", " ")]), [], ["nothing to train on", "1 with an empty side"]),
        (None, ["data.vocab_size=50000"], ["data.vocab_size=50000 is too large", "or less"]),
        (None, ["data.vocab_size=100"], ["data.vocab_size=100 is too small", "or more"]),
        (None, ["data.max_length=2"], ["200 over data.max_length"]),
        (None, ["data.target_lang=null"], ["data.target_lang is not set"]),
        (None, ["data.dir=."], ["holds files but no manifest.json"]),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(project, spoil, overrides, words):
    if spoil:
        spoil()
    before = set(Path().iterdir())
    message = refused("prepare", project, *overrides)
    assert all(word in message for word in words), message
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("spoil", "overrides", "words"),
    [
        (lambda: flip_a_bit(DATA / "train-00000.tar", 0.001), [], "train-00000.tar is damaged"),
        (lambda: (DATA / "train-00000.tar").write_bytes(bytes(1024)), [], "train-00000.tar is damaged"),
        ((DATA / "train-00000.tar").unlink, [], "train-00000.tar is missing"),
        (lambda: flip_a_bit(DATA / "tokenizer.model"), [], "tokenizer.model is damaged or was changed"),
        (lambda: flip_a_bit(DATA / "manifest.json"), [], "manifest.json is damaged"),
        (lambda: flip_a_bit(Path("train.en")), [], "different data.train"),
        (lambda: None, ["data.vocab_size=400"], "different data.vocab_size"),
    ],
)
def test_prepared_data_that_has_changed_is_refused(project, small, spoil, overrides, words):
    shutil.copytree(small.parent / "data", DATA)
    spoil()
    assert words in refused("train", project, *overrides)


def test_a_block_that_goes_bad_during_training_is_noticed(small):
    shutil.copytree(small.parent / "data", DATA)
    (shard,) = Manifest.of(DATA).shards
    flip_a_bit(DATA / shard.name, 0.3)
    with pytest.raises(Damaged, match=shard.name):
        shards.read_block(DATA, shard.name, shard.blocks[0])


def test_prepared_data_works_without_its_text(project, small):
    shutil.copytree(small.parent / "data", DATA)
    Path("train.en").unlink()
    assert "the prepared data stands for it" in manyheads("prepare", project).err
    assert "different data.train setting" in refused("prepare", project, "data.train.0.weight=2")


def test_a_newer_format_is_refused_as_such(project, monkeypatch):
    manyheads("prepare", project, before=lambda: setattr(Manifest, "FORMAT", 3))
    assert json.loads((DATA / "manifest.json").read_text())["format"] == 3
    assert "from a newer manyheads" in refused("prepare", project)


def test_the_synthetic_test_sentences_are_unseen_and_german():
    corpus = synthetic_corpus()
    assert not dict(corpus["train"]).keys() & dict(corpus["test"] + corpus["valid"]).keys()
    translations = dict(corpus["train"] + corpus["test"] + corpus["valid"])
    assert translations["The sheep thanks a cat."] == "Das Schaf dankt einer Katze."
    for english, german in translations.items():
        assert ("because" in english) == (", weil " in german)
        if " has " in english.partition("because")[2]:
            assert german.endswith(" hat.")


def test_the_multi30k_recipe_prepares_from_a_cache_filled_by_hand(public_data):
    shutil.copytree(public_data / "multi30k", "cache/multi30k", copy_function=shutil.copyfile)
    manyheads("prepare", "multi30k")
    assert Manifest.of(Path("runs/multi30k/data")).examples > 28900
    short = ("train.steps=2", "optimizer.warmup_steps=1", "train.valid_beam=0", "train.samples=0")
    assert "two passes are the same" in manyheads("train", "multi30k", "model.dropout=0", *short).err


def test_next_line_characters_in_a_real_corpus_end_no_line(public_data):
    assert sum(1 for _ in read_lines(public_data / "ende-mix" / "train.de.gz")) == 55507


def test_data_with_a_given_tokenizer_is_not_taken_for_data_that_learns_one(project, small):
    manyheads("prepare", project, f"data.tokenizer={small.parent}/data/tokenizer.model")
    assert "a different data.vocab_" in refused("prepare", project, "data.vocab_size=37000")
