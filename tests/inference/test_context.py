"""Translating with context, by a model of a made-up language whose pronouns need the sentence before."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
import sacrebleu
from support.harness import Command, manyheads, metric, refused, scores_in

from manyheads import Translator
from manyheads.inference import streaming
from manyheads.inference.output import LineOutput

NOUNS = {"dog": ("Hund", "Er"), "cat": ("Katze", "Sie"), "house": ("Haus", "Es")}
WORDS = {"red": "rot", "old": "alt", "big": "groß", "wet": "nass", "new": "neu", "sad": "traurig", "hot": "heiß"}
CONFIG = """
data:
  {source_lang: en, target_lang: de, train: [{path: train.tsv}], valid: {path: valid.tsv}, vocab_size: 330, context: 20,
   context_share: 0.7, check_languages: false, clean: {overlap: false}, max_length: 32}
model: {encoder_layers: 1, decoder_layers: 1, d_model: 48, d_ff: 64, heads: 4, dropout: 0, norm: pre}
optimizer: {lr: 0.01, warmup_steps: 20, schedule: linear}
train: {steps: 250, batch_tokens: 700, validate_every: 250, precision: fp32, samples: 0}
average: {last: 1}
parallel: {data: 1}
decode: {beam: 2, max_extra_tokens: 4}
run_dir: run
"""


def document(noun, first="red", second="old"):
    word, pronoun = NOUNS[noun]
    return [
        (f"The {noun} is {first}.", f"{word} ist {WORDS[first]}."),
        (f"It is {second}.", f"{pronoun} ist {WORDS[second]}."),
    ]


def write_project(folder):
    choose = random.Random(0).choice
    for name, count in {"train": 1500, "valid": 12}.items():
        documents = (document(choose(list(NOUNS)), choose(list(WORDS)), choose(list(WORDS))) for _ in range(count))
        rows = [f"{number}\t{en}\t{de}\n" for number, pairs in enumerate(documents) for en, de in pairs]
        (folder / f"{name}.tsv").write_text("".join(["document\ten\tde\n", *rows]), encoding="utf-8")
    (folder / "run.yaml").write_text(CONFIG)
    return folder / "run.yaml"


@pytest.fixture(scope="session")
def run(made_once):
    return (
        made_once("with context", lambda folder: manyheads("run", write_project(folder), f"run_dir={folder}/run"))
        / "run"
    )


def text_of(side, between="\n", within="\n"):
    return between.join(within.join(pair[side] for pair in document(noun)) + "\n" for noun in NOUNS)


def pronouns_in(text):
    return [word for word in text.split() if word in ("Er", "Sie", "Es")]


def test_validation_and_scores_use_the_context_and_have_document_bleu(run):
    assert metric(run, "valid/bleu")[250] == pytest.approx(100)
    assert metric(run, "valid/document_bleu")[250] == pytest.approx(100)
    alone = ("--config", run.parent / "run.yaml", "data.valid.documents=lines", "--output", "alone")
    manyheads("evaluate", run / "model", *alone)
    assert scores_in(run)["valid"]["document_bleu_signature"].startswith("documents:12|")
    assert scores_in(Path("alone"))["valid"]["bleu"] < 90


def test_document_bleu_is_sacrebleus_over_whole_documents():
    files = {"hyp": "a b c\nd e f g\nh i j k\n", "ref": "a b c d\ne f g\nh i x k\n", "ids": "one\none\ntwo\n"}
    for name, text in files.items():
        Path(name).write_text(text)
    arguments = ("score", "--hyp", "hyp", "--ref", "ref", "--lang", "de", "--document-ids")
    scores = json.loads(manyheads(*arguments, "ids", "--json").out)
    expected = sacrebleu.corpus_bleu(["a b c d e f g", "h i j k"], [["a b c d e f g", "h i x k"]]).score
    assert scores["document_bleu"] == pytest.approx(expected) and expected > scores["bleu"]
    Path("few").write_text("one\n")
    assert "hyp has 3 lines, but few has 1" in refused(*arguments, "few")


@pytest.mark.parametrize("flags", [(), ("--as-is",), ("--data", "2")], ids=str)
def test_each_paragraph_is_a_document_wherever_the_input_is_cut(run, flags):
    Path("in.txt").write_text(text_of(0))
    one_line_a_chunk = partial(setattr, streaming, "_BATCHES_READ_AHEAD", 1)
    out = manyheads("translate", run, "--input", "in.txt", "--batch-size", "1", *flags, before=one_line_a_chunk).out
    assert out == text_of(1)


def test_the_context_reaches_as_far_as_is_asked(run):
    apart = text_of(0, within="\n\n")
    assert len(set(pronouns_in(manyheads("translate", run, stdin=apart).out))) == 1
    assert len(set(pronouns_in(manyheads("translate", run, "--context", "none", stdin=text_of(0)).out))) == 1
    for noun in ("dog", "cat"):
        (first, _), (second, expected) = document(noun)
        out = manyheads("translate", run, "--context", "file", stdin=f"{first}\n\n\n{second}\n").out
        assert out.splitlines()[1:] == ["", "", expected]
    assert manyheads("translate", run, "--context", "line", stdin=text_of(0, "", " ")).out == text_of(1, "", " ")


@pytest.mark.parametrize("kind", ["named.tsv", "other.csv", "wmt.xml", "plain.txt"])
def test_no_context_reaches_across_the_documents_that_an_input_has(run, kind):
    """Each document's second sentence comes once more as a document by itself."""
    documents = [[pair[0] for pair in document(noun)[start:]] for noun in NOUNS for start in (0, 1)]
    rows = [(number, line) for number, lines in enumerate(documents) for line in lines]
    whole = (f'<doc><src lang="en"><seg>{"</seg><seg>".join(lines)}</seg></src></doc>' for lines in documents)
    Path("named.tsv").write_text("doc_id\ten\n" + "".join(f"{number}\t{line}\n" for number, line in rows))
    Path("other.csv").write_text("en,talk\n" + "".join(f"{line},{number}\n" for number, line in rows))
    Path("wmt.xml").write_text(f"<dataset>{''.join(whole)}</dataset>")
    Path("plain.txt").write_text("".join(f"{line}\n" for _, line in rows))
    Path("ids").write_text("".join(f"{number}\n" for number, _ in rows))
    flags = {"other.csv": ("--document-column", "talk"), "plain.txt": ("--document-ids", "ids")}.get(kind, ())
    two_lines_a_chunk = partial(setattr, streaming, "_BATCHES_READ_AHEAD", 1)
    out = manyheads("translate", run, "--input", kind, "--batch-size", "2", *flags, before=two_lines_a_chunk).out
    assert pronouns_in(out)[::2] == ["Er", "Sie", "Es"]
    assert len(set(pronouns_in(out)[1::2])) == 1
    if kind == "plain.txt":
        Path("ids").write_text("1\n" * 20)
        assert "has more than these 9" in refused("translate", run, "--input", kind, "--output", "out.txt", *flags)


def test_a_teacher_must_know_as_much_context(run):
    teacher = (
        "train.loss.name=distillation",
        f"train.loss.teacher={run}",
        f"data.tokenizer={run}/model/tokenizer.model",
    )
    assert "reads data.context=20" in refused(
        "train", run.parent / "run.yaml", *teacher, "data.context=40", "run_dir=new"
    )


def test_a_resumed_translation_has_the_context_of_the_lines_that_are_done(run):
    def stop_after(lines):
        streaming._BATCHES_READ_AHEAD = 1
        append = LineOutput.append
        LineOutput.append = lambda self, text, items: append(self, text, items) if items <= lines else 1 / 0

    Path("in.txt").write_text(text_of(0))
    command = ("translate", run, "--input", "in.txt", "--output", "out.txt", "--batch-size", "1")
    for lines in (1, 4, 7):
        assert Command(*command, before=partial(stop_after, lines)).finish().code
    assert "Resuming after line 7" in manyheads(*command).err
    assert Path("out.txt").read_text() == text_of(1)


def test_a_page_is_one_document_and_the_strings_of_a_program_are_not(run):
    translator = Translator(run)
    pages = ["\n\n```\ncode\n```\n\n".join(pair[0] for pair in document(noun)) for noun in NOUNS]
    assert pronouns_in(" ".join(translator.translate(pages, format="markdown"))) == ["Er", "Sie", "Es"]
    Path("in.md").write_text(pages[1])
    assert pronouns_in(manyheads("translate", run, "--input", "in.md").out) == ["Sie"]
    strings = [json.dumps(dict(zip("ab", (pair[0] for pair in document(noun)), strict=True))) for noun in NOUNS]
    assert len({json.loads(text)["b"] for text in translator.translate(strings, format="json")}) == 1


def test_the_texts_of_one_call_are_apart_unless_they_are_said_to_be_lines(run):
    """A server puts the texts of several clients into one call."""
    translator = Translator(run)
    lines = text_of(0).splitlines()
    assert len(set(pronouns_in(" ".join(translator.translate(lines))))) == 1
    assert translator.translate(lines, context="paragraph") == text_of(1).splitlines()
    assert [best.text for best, _ in translator.n_best(lines, 2, context="paragraph")] == text_of(1).splitlines()
    assert [each.translation for each in translator.details(lines, context="paragraph")] == text_of(1).splitlines()


def test_a_model_without_context_refuses_to_be_given_one(trained):
    assert "trained without data.context" in refused("translate", trained, "--context", "file", stdin="Hello.\n")


def test_a_decoder_that_knows_single_sentences_is_tuned_to_use_their_context():
    config = write_project(Path())
    decoder = ("model.encoder_layers=0", "model.decoder_layers=2", "model.positions=rotary")
    manyheads("train", config, *decoder, "data.context=0", "train.steps=60", "run_dir=first")
    manyheads("train", config, *decoder, "train.init_from=first", "data.context_sides=source")
    assert manyheads("translate", "run", stdin=text_of(0)).out == text_of(1)
