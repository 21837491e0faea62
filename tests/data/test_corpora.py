"""Cleaning, mixing and tokenizers, through `prepare` and `train`."""

import csv
import gzip
import hashlib
import json
import shutil
from collections import Counter
from http.server import SimpleHTTPRequestHandler
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from support.harness import (
    Command,
    assert_follows,
    assert_same_state,
    contents,
    layout,
    manyheads,
    pairs_in,
    refused,
    serving,
    stored_pairs,
    tar,
    term_at,
    write_pairs,
)
from support.toy import as_pairs

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.loading import load_config
from manyheads.data.examples import Examples
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import training_steps
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.manifest import HeldOut, Manifest
from manyheads.data.tokenizers.sentence_piece import SentencePiece

DATA = Path("data")


def dropped(folder=DATA):
    return {reason: count for reason, count in Manifest.of(folder).dropped.items() if count}


def test_a_spreadsheet_in_another_order_gives_the_clean_files_shards(project, small):
    with Path("saved.csv").open("w", encoding="utf-16", newline="") as file:
        rows = [["Corpus"], ["German", "English"], [], *(pair[::-1] for pair in pairs_in("train")[::-1]), ["", ""]]
        csv.writer(file, delimiter=";").writerows(rows)
    manyheads("prepare", project, "data.train=[{path: saved.csv}]")
    assert contents("data", "t*") == contents(small.parent / "data", "t*")


def test_each_reason_is_counted_and_shown_and_held_out_sets_stay_whole(project):
    good = pairs_in("train")
    test = pairs_in("test")
    faults = {
        "empty": ("Nothing", " "),
        "copy": ("Berlin 2024", "berlin  2024"),
        "overlap": (test[0][0].upper(), "Anders."),
        "duplicate": good[3],
        "too_long": ("dog " * 300, "Hund " * 300),
        "ratio": ("The dog.", "Hund " * 20),
    }
    write_pairs(Path("train"), [*good, *faults.values(), ("Other.", pairs_in("valid")[0][1])])
    write_pairs(Path("valid"), valid := [*pairs_in("valid"), ("", "leer"), ("same", "same"), ("same", "same")])
    err = manyheads("prepare", project).err
    assert dropped() == dict.fromkeys(faults, 1) | {"overlap": 2}
    assert sorted(stored_pairs()) == sorted(good)
    assert HeldOut.read(DATA / "valid.json").rows == valid
    report = (DATA / "report.txt").read_text()
    assert report.splitlines()[2].split() == [
        "data.train.0",
        "(train.en,",
        "train.de)",
        *map(str, (207, 1, 1, 2, 1, 0, 1, 1, 200, 200)),
    ]
    assert all(source[:20] in report for source, _ in faults.values())
    assert sum(int(line.split()[1]) for line in report.rpartition("---\n")[2].splitlines()) == 200
    assert "report.txt" in err

    keep_all = "data.clean={max_ratio: null, copies: false, duplicates: false, overlap: false}"
    assert "different data.clean" in refused("prepare", project, keep_all)
    manyheads("prepare", project, keep_all, "data.dir=all")
    assert dropped(Path("all")) == {"empty": 1, "too_long": 1}


def test_a_count_is_held_out_with_no_source_left_in_training(project):
    pairs = pairs_in("train")
    write_pairs(Path("train"), pairs + [(source, f"{target} Ja.") for source, target in pairs])
    manyheads("prepare", project, "data.valid=25", "data.vocab_size=500")
    held = HeldOut.read(DATA / "valid.json")
    assert len(set(held.sources)) == 25
    assert not set(held.sources) & {source for source, _ in stored_pairs()}
    assert dropped() == {"held_out": 25, "overlap": 25}
    assert "nothing to train on" in refused("prepare", project, "data.valid=200", "data.dir=other")


@pytest.mark.parametrize(
    ("settings", "per_epoch"),
    [([], [160, 40]), (["data.train.1.weight=2.5"], [160, 100]), (["data.temperature=2"], [160, 80])],
)
def test_weights_and_temperature_set_each_corpus_share(project, settings, per_epoch):
    pairs = pairs_in("train")
    write_pairs(Path("train"), pairs[:160])
    Path("more.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs[150:]))
    manyheads("prepare", project, "data.train.1.path=more.tsv", *settings)
    tokenizer = SentencePiece(DATA / "tokenizer.model")
    window, _ = next(Order(DATA, 1).windows(0))
    sources = Counter(tokenizer.decode(source) for source, _ in as_pairs(window))
    assert [sum(sources[source] for source, _ in part) for part in (pairs[:160], pairs[160:])] == per_epoch


BOTH_WAYS = [
    "data.train=[{source: train.en, target: train.de, tag: <2de>},"
    " {source: train.de, target: train.en, tag: <2en>, source_lang: de, target_lang: en, weight: 1.5}]",
    "data.valid.tag=<2de>",
    "data.test.held-out.tag=<2de>",
    "data.subword_dropout=0.2",
    "data.temperature=2",
]


def test_with_all_mixing_on_a_run_is_the_same_on_any_layout_and_after_a_stop(project):
    manyheads("train", project, *BOTH_WAYS, "run_dir=whole")
    tokenizer = SentencePiece(DATA / "tokenizer.model")
    assert [len(ids) for ids in tokenizer.encode(["<2de>", "<2en>"])] == [1, 1]
    assert Counter(source.split()[0] for source, _ in stored_pairs()) == {"<2de>": 200, "<2en>": 200}
    assert HeldOut.read(DATA / "valid.json").sources[0].startswith("<2de> ")

    assert Command("train", project, *BOTH_WAYS, before=term_at(13)).finish().code == 143
    manyheads("train", project, *BOTH_WAYS)
    assert_same_state(Path("runs/small"), Path("whole"))
    assert ModelFolder.find(Path("whole")).sources(["a", "<2en> b", "<2EN> c"], None) == [
        "<2de> a",
        "<2en> b",
        "<2EN> c",
    ]
    manyheads("train", project, *BOTH_WAYS, "run_dir=split", *layout("pipeline=2 data=2"))
    assert_follows(Path("split"), Path("whole"))
    assert "different data.train" in refused("train", project, *BOTH_WAYS, "data.train.1.weight=2")
    assert "data.subword_dropout was 0.2" in refused("train", project, *BOTH_WAYS, "data.subword_dropout=0")


def test_subword_dropout_respells_the_same_text_at_the_rate_asked(small):
    path = small.parent / "data/tokenizer.model"
    tokenizer = SentencePiece(path)
    pairs = pairs_in(small.parent / "train")
    plain = Examples.from_ids(*(tokenizer.encode(side) for side in zip(*pairs, strict=True)))
    first, second = (
        SubwordDropout(SentencePiece(path), 0.1, 999).apply(plain, np.random.default_rng(seed)) for seed in (1, 2)
    )
    assert [tuple(map(tokenizer.decode, pair)) for pair in as_pairs(first)] == pairs
    assert as_pairs(first) != as_pairs(second)
    assert 1.06 < first.lengths.sum() / plain.lengths.sum() < 1.125  # 0.1 / (1 - 2 x 0.1) if every piece could split
    bounded = SubwordDropout(SentencePiece(path), 0.5, longest := plain.lengths.max()).apply(
        plain, np.random.default_rng(0)
    )
    assert bounded.lengths.max() == longest
    assert [tuple(map(tokenizer.decode, pair)) for pair in as_pairs(bounded)] == pairs


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_given_tokenizer_with_other_special_ids_cuts_text_as_it_did(project, small, kind):
    sentencepiece.SentencePieceTrainer.train(
        input="train.en,train.de",
        model_prefix="mine",
        num_threads=1,  # see their_models.py
        vocab_size=120,
        model_type=kind,
        bos_id=-1,
        eos_id=7,
        minloglevel=2,
    )
    manyheads("prepare", project, "data.tokenizer=mine.model")
    ours = SentencePiece(DATA / "tokenizer.model")
    theirs = sentencepiece.SentencePieceProcessor(model_file="mine.model")
    assert len(ours) == 122
    for _, target in pairs_in("train"):
        assert ours.pieces(ours.encode([target])[0]) == theirs.id_to_piece(theirs.encode(target))
    assert "different tokenizer" in refused("prepare", project, f"data.tokenizer={small.parent}/data/tokenizer.model")
    assert "not a SentencePiece model" in refused("prepare", project, "data.tokenizer=mine.vocab")


def test_a_test_set_has_its_own_language_and_references(trained):
    Path("t.tsv").write_text("The dog sees the cat.\t狗看见猫\t狗看到猫\n")
    outcome = manyheads(
        "evaluate",
        shutil.copytree(trained, "run"),
        "data.test={zh: {path: t.tsv, columns: [1, 2, 3], target_lang: zh-CN}}",
    )
    assert "nrefs:2|case:mixed|eff:no|tok:zh" in outcome.out


REAL = {
    "paracrawl": ("de", "{path: REAL/paracrawl-v7.en-de.tsv.gz, columns: [3, 4]}", 1000),
    "tico": ("fr", "{path: REAL/tico19.en-fr.tmx.gz}", 3071),
    "iwslt": ("de", "{source: REAL/IWSLT*.en.xml.gz, target: REAL/IWSLT*.de.xml.gz}", 888),
    "wmt": ("ha", "{path: REAL/wmt-format.sample-src-ref.xml.gz}", 1000),
    "opus": ("fr", "{path: REAL/opus-moses.en-fr.txt.zip}", 98),
}


@pytest.mark.parametrize("name", REAL)
def test_real_files_prepare(public_data, name):
    lang, entry, count = REAL[name]
    Path("REAL").symlink_to(public_data / "real-files")
    settings = f"{{source_lang: en, target_lang: {lang}, train: [{entry}], vocab_size: 900, dir: data}}"
    manyheads("prepare", "tiny", f"data={settings}")
    manifest = Manifest.of(DATA)
    assert manifest.examples + sum(manifest.dropped.values()) == count
    assert manifest.examples > 0.9 * count


def test_tatoeba_is_sorted_by_length_on_disk_and_trains_in_no_such_order(public_data):
    settings = ["data.source_lang=en", "data.target_lang=de", "data.vocab_size=1000", "data.dir=data"]
    manyheads("prepare", "tiny", f"data.train.0.path={public_data}/tatoeba/tatoeba.en-de.tsv.gz", *settings)
    manifest = Manifest.of(DATA)
    assert manifest.examples + sum(manifest.dropped.values()) == 169_197
    steps = islice(training_steps(Order(DATA, 1), 0, 20_000, 20_000, 0, 1), 120)
    means = np.array([step.micro_batches[0].examples.source.lengths.mean() for step in steps])
    assert abs(means / means.mean() - 1).max() < 0.06


@pytest.mark.parametrize(("recipe", "corpora"), [("wmt14-en-de-big", 3), ("wmt14-en-fr-big", 5)])
def test_a_wmt14_recipe_runs_on_small_archives_of_the_same_layout(project, recipe, corpora):
    lang = recipe[9:11]
    pairs = pairs_in("train")
    both = {"en": 0, lang: 1}

    def text(number, side):
        return "".join(f"{pair[side]}\r\n" for pair in pairs[number * 40 :][:40]).encode()

    def sgml(stem, side):
        segments = "".join(f'<seg id="{n}">{pair[side]}</seg>\n' for n, pair in enumerate(pairs_in(stem)))
        return f'<doc docid="x">\n{segments}</doc>'.encode()

    stems = {
        "training-parallel-europarl-v7.tgz": f"training/europarl-v7.{lang}-en",
        "training-parallel-commoncrawl.tgz": f"commoncrawl.{lang}-en",
        "training-parallel-nc-v9.tgz": f"training/news-commentary-v9.{lang}-en",
        "training-parallel-un.tgz": "un/undoc.2000.fr-en",
    }
    archives = {
        name: {f"{stem}.{code}": text(number, side) for code, side in both.items()}
        for number, (name, stem) in enumerate(stems.items())
    }
    archives["training-giga-fren.tar"] = {
        f"giga-fren.release2.fixed.{c}.gz": gzip.compress(text(4, s)) for c, s in both.items()
    }
    archives["test.tgz"] = {f"test/newstest2013-src.{c}.sgm": sgml("valid", s) for c, s in both.items()}
    archives["test-full.tgz"] = {
        f"test-full/newstest2014-{lang}en-{('src', 'ref')[s]}.{c}.sgm": sgml("test", s) for c, s in both.items()
    }
    for name, members in archives.items():
        Path(name).write_bytes(gzip.compress(tar(members)) if name.endswith("gz") else tar(members))

    config = load_config(recipe)
    assert (config.model.d_model, config.train.steps, config.average.last, config.decode.beam) == (1024, 300_000, 20, 4)
    with serving(SimpleHTTPRequestHandler) as server:
        data = config.data.model_dump(mode="json", exclude_defaults=True)
        for corpus in [*data["train"], data["valid"], *data["test"].values()]:
            for file in corpus.values():
                name = file["url"].rpartition("/")[2]
                algorithm = "md5" if "md5" in file else "sha256"
                file |= {
                    "url": f"{server.address}/{name}",
                    algorithm: hashlib.new(algorithm, Path(name).read_bytes()).hexdigest(),
                }
        small = "model.d_model=32 model.d_ff=32 model.encoder_layers=1 model.decoder_layers=1 train.steps=2 data=1"
        small += " train.batch_tokens=200 decode.max_extra_tokens=1 data.vocab_size=450 train.samples=0"
        out = manyheads("run", recipe, f"data={json.dumps(data)}", *layout(small)).out
    assert Manifest.of(Path("runs", recipe, "data")).per_epoch == [40] * corpora
    assert "newstest2014 (30 sentences)" in out
    assert "style:compound-split" in out


def test_the_recipes_name_the_listed_archives(public_data):
    with (public_data / "wmt14-urls.tsv").open() as file:
        listed = {row["url"]: row["checksum"] for row in csv.DictReader(file, delimiter="\t")}
    for data in (load_config(f"wmt14-en-{name}").data for name in ("de-base", "de-big", "fr-big")):
        for corpus in [*data.train, data.valid, *data.test.values()]:
            assert all(listed[file.url] == ":".join(file.checksum) for file in corpus.files)


def test_the_tatoeba_recipe_reads_a_file_with_credits_and_shares_no_source_with_validation(public_data):
    lines = gzip.decompress((public_data / "tatoeba/tatoeba.en-de.tsv.gz").read_bytes()).decode().splitlines()
    Path("deu.txt").write_text(
        "".join(f"{line}\tCC-BY 2.0 (France) Attribution: tatoeba.org\n" for line in lines[::10])
    )
    manyheads("prepare", "tatoeba", "data.train=[{path: deu.txt, columns: [1, 2]}]", "data.dir=data")
    held = HeldOut.read(DATA / "valid.json")
    assert len(set(held.sources)) == 3000
    assert not set(held.sources) & {source for source, _ in stored_pairs()}
    assert not any("CC-BY" in source + target for source, target in stored_pairs())
    assert load_config("tatoeba").optimizer == load_config("multi30k").optimizer
