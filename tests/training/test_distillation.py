"""A student and its teacher in whole runs."""

import shutil
from pathlib import Path

import pytest
from support.harness import (
    assert_follows,
    checkpoints,
    flip_a_bit,
    layout,
    manyheads,
    metric,
    refused,
)
from support.layouts import FEW_TOKENS

from manyheads.config.loading import load_config
from manyheads.errors import Damaged, UserError
from manyheads.ranks.layout import choose_layout
from manyheads.workflow.stages import check_run

RUN = Path("runs/small")


def test_a_student_learns_from_its_teacher_on_any_layout(small, trained):
    same = [f"train.loss={{name: distillation, teacher: {trained}}}", "model.d_model=16", "train.steps=6", FEW_TOKENS]
    manyheads("train", small, *same, "run_dir=one")
    divergence = metric(Path("one"), "train/divergence")
    assert divergence[6] < divergence[1] - 0.1
    manyheads("train", small, *same, *layout("tensor=2 pipeline=2"))
    assert_follows(RUN, Path("one"))
    other = ["data.vocab_size=500", "data.dir=other", "run_dir=other"]
    assert f"set data.tokenizer={trained}/model/tokenizer.model" in refused("train", small, *same, *other)
    manyheads("train", small, *same, *other, f"data.tokenizer={trained}/model/tokenizer.model", "train.steps=1")


def test_a_teacher_may_move_but_not_change_and_must_suit_the_run(small, trained):
    def check(teacher, *overrides):
        config = load_config(small, [f"train.loss={{name: distillation, teacher: {teacher}}}", *overrides])
        check_run(config)
        choose_layout(config, None)

    shutil.copytree(trained / "model", "moved")
    manyheads("train", small, "train.loss=distillation", f"train.loss.teacher={trained}", "train.steps=1")
    check("moved")
    with pytest.raises(UserError, match="not the one that this run has learnt from"):
        check(checkpoints(trained)[-1])
    for text, words in {
        "data.source_lang=de data.target_lang=en": "translates from en to de",
        "data.both_directions=1": "knows one direction",
        "model.heads=8 tensor=8": "does not divide model.heads=4 of the teacher",
    }.items():
        with pytest.raises(UserError, match=words):
            check("moved", "run_dir=new", *layout(text))
    flip_a_bit(next(Path("moved").glob("*.safetensors")))
    with pytest.raises(Damaged):
        check("moved", "run_dir=new")
