"""`run` and `evaluate`: their scores, and which stages are done again."""

import json
import shutil
from pathlib import Path

import pytest
import sacrebleu
from support.harness import (
    checkpoints,
    manyheads,
    metric,
)

from manyheads import Translator
from manyheads.data.corpora.text import read_lines


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def test_the_model_learns_and_its_scores_are_sacrebleus(trained, small):
    scores = json.loads((trained / "scores.json").read_text())["held-out"]
    sources, references = (list(read_lines(small.parent / name)) for name in ("test.en", "test.de"))
    translations = Translator(trained / "model", precision="fp32").translate(sources, as_is=True)
    assert list(read_lines(trained / "translations/held-out.txt")) == translations
    assert scores["bleu"] == sacrebleu.corpus_bleu(translations, [references]).score > 20
    assert scores["chrf"] == sacrebleu.corpus_chrf(translations, [references]).score
    assert scores["signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a")


def test_validation_bleu_is_that_of_the_checkpoint(trained, small):
    sources, references = (list(read_lines(small.parent / name)) for name in ("valid.en", "valid.de"))
    translations = Translator(checkpoints(trained)[-1], precision="fp32", beam=1).translate(sources, as_is=True)
    assert metric(trained, "valid/bleu")[240] == sacrebleu.corpus_bleu(translations, [references]).score


def test_run_skips_what_is_done_and_redoes_what_has_changed(run):
    arguments = ("run", run / "config.yaml", f"run_dir={run}")
    stamps = {
        path: path.stat().st_mtime_ns for path in [run / "scores.json", *run.glob("model/*"), run / "metrics.jsonl"]
    }
    assert "BLEU" in manyheads(*arguments).out
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    manyheads(*arguments, "decode.beam=2")
    assert json.loads((run / "scores.json").read_text())["held-out"]["decode"]["beam"] == 2
    manyheads("train", *arguments[1:], "train.steps=241")
    status = json.loads(manyheads("status", run, "--json").out)
    assert (status["state"], status["test_bleu"]) == ("trained", {})
    manyheads(*arguments, "train.steps=241")
    assert json.loads((run / "scores.json").read_text())["held-out"]["steps"][-1] == 241


def test_evaluate_over_ranks_and_on_another_test_set(run, small):
    before = json.loads((run / "scores.json").read_text())
    other = [
        f"data.test.other.{side}={small.parent}/valid.{lang}" for side, lang in (("source", "en"), ("target", "de"))
    ]
    assert "other (7 sentences)" in manyheads("evaluate", run, "--tensor", 2, "--data", 2, *other).out
    assert json.loads((run / "scores.json").read_text())["held-out"] == before["held-out"]
