"""A run whose length is given as `train.minutes`."""

import time
from itertools import accumulate, chain, repeat
from pathlib import Path

import pytest
from support.harness import assert_follows, at_step, manyheads, metric, plan, refused, steps_done

from manyheads.checkpoint.change_requests import with_changes
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.errors import UserError
from manyheads.optim.schedule import learning_rate
from manyheads.parallel.group import ALONE
from manyheads.training import pace

RUN = Path("runs/small")
SCHEDULE = ("optimizer.schedule=linear", "optimizer.warmup_steps=16")


def steps_taken(monkeypatch, seconds, *overrides, done=0, timed=None, changes=None):
    """The length of a run of `tiny` whose steps take these seconds, having checked its record and its rates."""
    clock = accumulate(chain(seconds, repeat(seconds[-1])), initial=0)
    monkeypatch.setattr(pace, "monotonic", lambda: next(clock))
    plan = load_run_config("tiny", ["run_dir=.", "optimizer.warmup_steps=100", *overrides])
    if timed:
        plan = plan.with_steps(timed).with_pace(timed / plan.train.minutes)
        RunFolder(Path()).write_config(plan)
    timer = pace.Pace(ALONE, plan, done)
    step = done
    rates = {}
    while step < plan.train.steps:
        step += 1
        rates[step] = learning_rate(plan.optimizer, 128, plan.train.steps, step)
        plan = timer.after(step, plan)
        if step in (changes or {}):
            plan = with_changes(plan, {"train": changes[step]}, step)
            RunFolder(Path()).write_config(plan)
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


@pytest.mark.quick
@pytest.mark.parametrize(
    ("most", "step", "change", "expected"),
    [
        ("null", 110, {"minutes": 20}, 2400),  # the start is now longer, and is timed on
        (2000, 110, {"minutes": 40}, 2000),
        (1100, 105, {"minutes": 9.5}, 1100),  # the minutes are still more than it needs
        (1100, 101, {"minutes": 9}, 1080),
    ],
)
def test_other_minutes_give_the_steps_of_the_timed_pace(monkeypatch, most, step, change, expected):
    overrides = ("train.minutes=10", f"train.most_steps={most}")
    assert steps_taken(monkeypatch, [0.5], *overrides, changes={step: change}) == expected


@pytest.mark.quick
@pytest.mark.parametrize(("done", "expected"), [(40, 6000), (150, 12_000)])
def test_after_the_warm_up_a_launch_on_fewer_nodes_keeps_the_length(monkeypatch, done, expected):
    assert steps_taken(monkeypatch, [0.125], "train.minutes=12.5", done=done, timed=12_000) == expected


def test_a_run_that_has_ended_at_its_most_steps_goes_on_when_those_are_raised(small):
    arguments = (small, *SCHEDULE, "train.validate_every=1000")
    manyheads("train", *arguments, "train.minutes=600", "train.most_steps=18")
    assert load_run_config(RUN / "config.yaml", ["train.minutes=60"]).train.steps == 18
    assert load_run_config(RUN / "config.yaml", ["run_dir=again", "train.minutes=60"]).minutes_to_time == 60
    manyheads("train", *arguments, "train.minutes=600", "train.most_steps=22")
    assert steps_done(RUN) == 22

    pace_here = RunFolder(RUN).read_config().train.steps_a_minute
    on_gpus = plan(RUN / "config.yaml", "train.most_steps=null", "--gpus=8", "--gpu=h100")
    assert on_gpus["steps"] == round(600 * pace_here)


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
    with pytest.raises(UserError, match="the whole run"):
        with_changes(RunFolder(RUN).read_config(), {"train": {"minutes": 0.01}}, steps - 1)
    assert "Training is done" in manyheads("train", *arguments, "train.minutes=0.02").err
    assert RunFolder(RUN).read_config().train.steps == steps
    assert "Give train.steps" in refused("train", "again/config.yaml", "train.minutes=1")


@pytest.mark.quick
def test_minutes_need_a_warm_up_to_time_and_no_other_length():
    assert "at least 16" in refused("train", "quickstart", "train.minutes=1", "optimizer.warmup_steps=3")
    assert "keep one" in refused("train", "quickstart", "train.minutes=1", "train.epochs=3")
