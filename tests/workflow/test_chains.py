"""Corpora that need another model: back-translation, distillation, and a filter by a model's score."""

import re
from pathlib import Path

import pytest
from support.chain import BACK_TRANSLATED, mono_text, write_reverse_config
from support.harness import Command, manyheads, pairs_in, refused, stored_pairs, term_at, write_pairs

from manyheads import Translator

KEEP_ALL = ("data.clean.max_ratio=null", "train.steps=1", "data.test=null")


def test_one_command_trains_the_reverse_model_translates_and_trains_and_skips_what_is_done(project):
    write_reverse_config(steps=30)
    command = (project, BACK_TRANSLATED, *KEEP_ALL)
    assert "use `run` or `submit`" in refused("train", *command)
    assert "Saved step 7" in Command("run", *command, before=term_at(7)).finish().err
    assert "Resuming from step 7" in manyheads("run", *command).err
    sampled = Translator("runs/reverse", precision="fp32", top_k=3).translate(mono_text(), as_is=True)
    assert {pair for pair in stored_pairs() if pair[0].startswith("<bt> ")} == {
        (f"<bt> {source}", target) for source, target in zip(sampled, mono_text(), strict=True)
    } - {
        pair
        for pair in ((f"<bt> {s}", t) for s, t in zip(sampled, mono_text(), strict=True))
        if pair[1] in dict(pairs_in("valid")).values()
    }
    manyheads("translate", "runs/small", "--to=de", stdin="The dog runs.")  # <bt> names no language
    again = manyheads("run", *command, "data.dir=data", "run_dir=second").err
    assert "reverse" not in again and "Translating" not in again
    Path("mono.de").write_text("Ein anderer Satz.\n")
    assert "different data.train" in refused("run", *command)


def test_a_student_trains_on_its_teachers_translations(project, trained):
    sources = [source for source, _ in pairs_in("train")]
    manyheads(
        "prepare", project, f"data.train={{source: train.en, translated_by: {trained}}}", *KEEP_ALL, "data.valid=null"
    )
    expected = Translator(trained, precision="fp32").translate(sources, as_is=True)
    assert sorted(stored_pairs()) == sorted(zip(sources, expected, strict=True))


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("{source: train.en, translated_by: reverse.yaml}", "needs a model from en to de, and"),
        ("{target: mono.de, translated_by: absent}", "neither a config nor a model folder"),
        ("{target: absent.de, translated_by: reverse.yaml}", "there is no file"),
        ("{source: train.en, target: train.de, translated_by: reverse.yaml}", "not both"),
    ],
)
def test_a_chain_that_cannot_work_is_refused_before_any_of_it_runs(project, corpus, message):
    write_reverse_config(steps=30)
    assert message in refused("run", project, f"data.train.1={corpus}")
    assert not Path("runs/reverse").exists()


def test_a_config_that_needs_its_own_model_is_refused(project):
    project.write_text(project.read_text().replace("target: train.de}]", "translated_by: small.yaml}]"))
    assert "needs that run's own model" in refused("run", project)


def test_a_models_score_drops_the_pairs_below_it(project, trained):
    pairs = pairs_in("train")
    noisy = [*pairs[40:], *((source, pairs[n + 50][1]) for n, (source, _) in enumerate(pairs[:40]))]
    write_pairs(Path("train"), noisy)
    manyheads("prepare", project, f"data.clean.score={{by: {trained}, least: -1.5}}", *KEEP_ALL)
    scores = Translator(trained, precision="fp32").score(noisy)
    kept = [pair for pair, score in zip(noisy, scores, strict=True) if score.log_probability / score.tokens >= -1.5]
    assert sorted(stored_pairs()) == sorted(kept) and 150 < len(kept) < 170
    assert re.search(r"score: \d+ that the model finds unlikely.*such as", Path("data/report.txt").read_text())
