"""Whatever drops, cuts or cannot represent text says so, with a count and an example."""

import gzip
import json
import lzma
import os
import signal
from pathlib import Path

import pytest
import sentencepiece
from support.harness import Command, layout, manyheads, pairs_in, refused, stored_pairs, wait_until, write_pairs
from support.toy import write_random_model
from support.toy_tasks import write_task
from transformers import AutoTokenizer

from manyheads import Translator, UserError
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.interop import to_hf_tokenizer

THAI = "รถไฟขบวนนี้จะออกจากสถานีตอนแปดโมงเช้า"
SOURCES = ["The dog sees the cat.", "A sheep thanks the cat."]


@pytest.fixture(scope="module")
def latin(small, tmp_path_factory):
    """A tokenizer with no bytes to fall back on."""
    prefix = tmp_path_factory.mktemp("latin") / "spiece"
    files = f"{small.parent}/train.en,{small.parent}/train.de"
    sentencepiece.SentencePieceTrainer.train(
        input=files, model_prefix=prefix, vocab_size=150, character_coverage=1, minloglevel=2, num_threads=1
    )
    return prefix.with_suffix(".model")


def test_prepare_counts_unknown_text_and_refuses_much_of_it(project, latin):
    pairs = pairs_in("train")
    write_pairs(Path("train"), [*pairs, ("The cat.", f"Die {THAI}")])
    said = manyheads("prepare", project, f"data.tokenizer={latin}").err
    assert "201 rows of data.train, there are 1 with text that the tokenizer does not know, losing 50%" in said
    assert THAI in said and THAI in Path("data/report.txt").read_text()

    write_pairs(Path("train"), [(source, f"{THAI} {THAI}") for source, _ in pairs])
    settings = (f"data.tokenizer={latin}", "data.dir=thai", "data.clean.max_ratio=null")
    assert "100% of the text of data.train would be lost" in refused("prepare", project, *settings)
    assert not Path("thai").exists()
    manyheads("prepare", project, *settings, "data.max_lost=1")


def test_prepare_refuses_to_leave_out_most_pairs_but_not_duplicates_or_blank_rows(project):
    message = refused("prepare", project, "data.max_length=7")
    assert "over data.max_length, such as '" in message and "raise data.max_lost" in message
    write_pairs(Path("train"), pairs_in("train") * 3 + [("", "")] * 900)
    manyheads("prepare", project)
    assert Manifest.of(Path("data")).examples == 200


def test_texts_that_a_classifier_cuts_are_counted():
    config = write_task("task", "classification")
    with Path("task/train.csv").open("a") as file:
        file.write("the dog " * 29 + ",plain\n")
    assert "there are 1 cut short at data.max_length, losing 50%" in manyheads("prepare", config).err


def test_a_tokenised_copy_of_the_test_set_stays_out_of_training(project):
    leaked = [tuple(side.lower().replace(".", " .").replace(",", " ,") for side in pair) for pair in pairs_in("test")]
    write_pairs(Path("more"), leaked)
    said = manyheads("prepare", project, "data.train.1={source: more.en, target: more.de}").err
    assert sorted(stored_pairs()) == sorted(pairs_in("train"))
    assert "The target of data.train.1 looks tokenised: 30 of its first 30 lines" in said
    assert "data.train.0 looks" not in said


def test_translate_counts_the_lines_that_the_model_cannot_read(latin):
    Path("adopted").write_bytes(SentencePiece.adopt(latin))
    write_random_model(Path("model"), Path("adopted"))
    outcome = manyheads("translate", "model", "--beam=1", stdin=f"The dog.\nThe {THAI}\n{THAI}\n")
    assert f"does not know, in 2 of lines 1 to 3, such as line 2 ('{THAI}')" in outcome.err
    assert outcome.out.count("\n") == 3


def test_output_that_is_cut_is_counted_and_a_flag_raises_the_limit(small, trained):
    lines = "".join(f"{source}\n" for source, _ in pairs_in(small.parent / "test"))
    cut, whole = (manyheads("translate", trained, "--beam=1", f"--max-extra-tokens={n}", stdin=lines) for n in (0, 99))
    changed = [n for n, (a, b) in enumerate(zip(*(o.out.splitlines() for o in (cut, whole)), strict=True), 1) if a != b]
    count = int(cut.err.partition("was cut at the length limit in ")[2].split()[0])
    assert count >= len(changed) > 0 and "Raise --max-extra-tokens" in cut.err
    assert "warning" not in whole.err


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.jsonl", "".join(json.dumps({"id": 1, "en": line, "de": "x"}) + "\n" for line in SOURCES), []),
        ("in.json", json.dumps([{"mine": line} for line in SOURCES]), ["--column=mine"]),
        ("in.sgm", "<srcset><doc>\n" + "".join(f"<seg>{line}</seg>\n" for line in SOURCES) + "</doc></srcset>", []),
        ("in.tsv", "\n".join(SOURCES), []),
        ("in.jsonl", "\n".join(SOURCES), ["--format=text"]),
    ],
    ids=["jsonl", "column", "sgml", "one column", "format"],
)
def test_translate_reads_the_text_and_not_its_markup(trained, name, content, flags):
    Path(name).write_text(content)
    out = manyheads("translate", trained, "--input", name, "--precision=fp32", *flags).out
    assert out.splitlines() == Translator(trained, precision="fp32").translate(SOURCES)


@pytest.mark.parametrize(("name", "decompress"), [("out.gz", gzip.decompress), ("out.XZ", lzma.decompress)])
def test_output_is_compressed_as_its_name_says(trained, name, decompress):
    manyheads("translate", trained, "--output", name, "--precision=fp32", stdin="\n".join(SOURCES))
    lines = decompress(Path(name).read_bytes()).decode().splitlines()
    assert lines == Translator(trained, precision="fp32").translate(SOURCES)


@pytest.mark.parametrize("ranks", [1, 2])
def test_term_leaves_no_hidden_file(trained, ranks):
    os.mkfifo("in")
    command = Command("translate", trained, "--input=in", "--output=out", f"--data={ranks}")
    with Path("in").open("w") as pipe:
        print(SOURCES[0], file=pipe, flush=True)
        wait_until(lambda: any(path.stat().st_size for path in Path().glob(".out*")))
        command.signal_all(signal.SIGTERM)
        assert command.finish().code == 143
    assert list(Path().iterdir()) == [Path("in")]


@pytest.fixture(scope="module")
def tagged(small, tmp_path_factory):
    run = tmp_path_factory.mktemp("tagged")
    pair = f"source: {small.parent}/train.en, target: {small.parent}/train.de"
    corpora = f"data.train=[{{{pair}, tag: '>>de<<'}}, {{{pair}, tag: <bt>}}]"
    held_out = ("data.valid.tag=>>de<<", "data.test.held-out.tag=>>de<<", "train.validate_every=0")
    manyheads("train", small, corpora, *held_out, f"run_dir={run}", *layout("data.dir=null train.steps=1"))
    return run


def test_a_mistyped_tag_is_refused_or_counted(tagged, project):
    assert "which are <bt>, >>de<<" in refused("translate", tagged, "--prefix", ">>dee<<")
    with pytest.raises(UserError, match="has none of this model's tags"):
        Translator(tagged, prefix="<BT>")
    assert "none of this model's tags" in refused("evaluate", tagged, "data.test.held-out.tag=de")
    said = manyheads("translate", tagged, "--beam=1", stdin="<bt> A dog.\n<bx> A dog.\n\n").err
    assert "there is none in 1 of lines 1 to 3, such as line 2 ('<bx> A dog.')" in said
    message = refused("prepare", project, "data.train.0.tag=<2de>", "data.valid.tag=<2ed>")
    assert "data.valid has the tag <2ed>, which the model is not trained with" in message


def test_exported_tags_keep_their_ids_and_the_check_sees_if_they_do_not(tagged):
    manyheads("export", tagged, "--format=huggingface", "--output=out")
    texts = [">>de<< A dog.", "<bt> A dog.", "A >>de<< dog."]
    ours = SentencePiece(tagged / "data/tokenizer.model").encode(texts)
    assert [ids[:-1] for ids in AutoTokenizer.from_pretrained("out")(texts).input_ids] == ours

    def forget():
        to_hf_tokenizer._language_codes = lambda _: {}

    outcome = Command("export", tagged, "--format=huggingface", "--output=bad", before=forget).finish()
    assert (outcome.code, Path("bad").exists()) == (1, False)
    assert "does not read the tag >>de<<" in outcome.err
