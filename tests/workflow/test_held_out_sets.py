"""Test sets that overlap the training data or do not suit their score."""

import shutil
from pathlib import Path

from support.harness import (
    checkpoints,
    manyheads,
    pairs_in,
    refused,
    scores_in,
    write_pairs,
)

RUN = Path("runs/small")


def test_a_test_set_that_came_late_is_scored_with_its_overlap(small, trained):
    pairs = pairs_in(small.parent / "train")
    new = pairs_in(small.parent / "test")
    write_pairs(Path("late"), [*pairs[:3], (pairs[3][0], "Anders."), ("Otherwise.", pairs[4][1]), *new[:4]])
    shutil.copytree(trained, RUN)
    out = manyheads("evaluate", RUN, "data.test.late={source: late.en, target: late.de}", "decode.beam=1").out
    assert "late (9 sentences, of which 5 were trained on)" in out
    assert {name: entry["trained_on"] for name, entry in scores_in(RUN).items()} == {"held-out": 0, "late": 5}


def test_a_score_that_does_not_suit_the_references_is_refused_before_training(project):
    write_pairs(Path("test"), [("The dog sees the cat.", "狗看见猫")])
    assert "tokenised BLEU needs spaces" in refused("run", project, "score.tokenised=lower-cased")
    assert not checkpoints(RUN)
