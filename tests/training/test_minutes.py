"""A run whose length is given as `train.minutes`."""

import time
from itertools import accumulate, chain, repeat
from pathlib import Path

import pytest
from support.harness import assert_follows, at_step, manyheads, metric, refused, steps_done

from manyheads.checkpoint.change_requests import with_changes
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.optim.schedule import learning_rate
from manyheads.parallel.group import ALONE
from manyheads.training import pace

RUN = Path("runs/small")
SCHEDULE = ("optimizer.schedule=linear", "optimizer.warmup_steps=16")


def steps_taken(monkeypatch, seconds, *overrides, done=0):
    """The length of a run of `tiny` whose steps take these seconds, having checked its record and its rates."""
    clock = accumulate(chain(seconds, repeat(seconds[-1])), initial=0)
    monkeypatch.setattr(pace, "monotonic", lambda: next(clock))
    plan = load_run_config("tiny", ["run_dir=.", "optimizer.warmup_steps=100", *overrides])
    timer = pace.Pace(ALONE)
    step = done
    rates = {}
    while step < plan.train.steps:
        step += 1
        rates[step] = learning_rate(plan.optimizer, 128, plan.train.steps, step)
        plan = timer.after(step, plan)
    assert rates == {number: learning_rate(plan.optimizer, 128, step, number) for number in rates}
    assert RunFolder(Path()).read_config().train.steps == step
    return step


@pytest.mark.quick
@pytest.mark.parametrize(
    ("seconds", "done", "expected"),
    [
        ([0.5] * 100, 0, 1200),
        ([100] * 3 + [0.5] * 97, 0, 603),  # the first steps compile
        ([0.5] * 70 + [60.5] + [0.5] * 29, 0, 1080),  # a validation
        ([0.5] * 60, 40, 1200),  # resumed within the warm-up
        ([0.08] * 200 + [0.1], 0, 6040),  # short examples come first
        ([0.1] * 150 + [1], 0, 2561),  # the rate has held for too long to end in time
        ([20] * 100, 0, 30),  # the time is up within the warm-up
    ],
)
def test_the_steps_fill_the_minutes(monkeypatch, seconds, done, expected):
    assert steps_taken(monkeypatch, seconds, "train.minutes=10", done=done) == expected


@pytest.mark.quick
@pytest.mark.parametrize(("most", "expected"), [(700, 700), (5000, 1200), (50, 50)])
def test_a_run_with_time_to_spare_ends_at_its_most_steps(monkeypatch, most, expected):
    assert steps_taken(monkeypatch, [0.5], "train.minutes=10", f"train.most_steps={most}") == expected


def test_a_timed_run_is_the_run_of_its_steps_on_another_layout_and_keeps_them(small):
    arguments = (small, *SCHEDULE, "data.short_first=100", "train.validate_every=1000")
    slowed = at_step(lambda *_: time.sleep(0.1))
    said = manyheads("train", *arguments, "parallel.data=2", "train.minutes=0.04", before=slowed).err
    steps = steps_done(RUN)
    assert f"train.minutes=0.04 takes {steps} step" in said and steps <= 24

    manyheads("train", RUN / "config.yaml", "run_dir=again", "parallel.data=1")
    assert RunFolder(Path("again")).read_config().train.minutes is None
    assert metric(Path("again"), "train/lr") == metric(RUN, "train/lr")
    assert_follows(Path("again"), RUN)

    assert "Training is done" in manyheads("train", *arguments, "train.minutes=0.04").err
    assert load_run_config(RUN / "config.yaml").train.steps == steps
    assert load_run_config(RUN / "config.yaml", ["train.minutes=0.08"]).train.steps == 2 * steps
    assert load_run_config(RUN / "config.yaml", ["train.steps=5000"]).train.minutes is None
    assert with_changes(RunFolder(RUN).read_config(), {"train": {"minutes": 0.12}}, 1).train.steps == 3 * steps
    assert "the whole run" in refused("train", *arguments, "train.minutes=0.02")
    assert RunFolder(RUN).read_config().train.steps == steps
    assert "Give train.steps" in refused("train", "again/config.yaml", "train.minutes=1")


@pytest.mark.quick
def test_minutes_need_a_warm_up_to_time_and_no_other_length():
    assert "at least 16" in refused("train", "quickstart", "train.minutes=1", "optimizer.warmup_steps=3")
    assert "keep one" in refused("train", "quickstart", "train.minutes=1", "train.epochs=3")
