"""A plan's goodput, its corpus that is not there yet, and several sizes side by side."""

import json

import pytest
from support.harness import manyheads, refused

H100 = ("--gpu=h100", "--gpus")


def planned(*arguments):
    return [json.loads(line) for line in manyheads("plan", *arguments, "--json").out.splitlines()]


def test_goodput_follows_from_the_rate_of_failures():
    (usual,), (none,), (many,) = (planned("3b", *H100, 64, *rate) for rate in ([], ["--failures=0"], ["--failures=50"]))
    assert usual["goodput"]["failures_a_day"] == pytest.approx(419 / 54 * 64 / 16384)
    assert none["goodput"]["share"] == pytest.approx(1 - none["goodput"]["saving_share"])
    between = 365 * 86400 / 50 / 64
    lost = sum(many["goodput"]["seconds_lost_a_failure"].values())
    assert many["goodput"]["share"] == pytest.approx(none["goodput"]["share"] * between / (between + lost))
    assert "Estimated goodput" in manyheads("plan", "3b", *H100, 64).out


def test_sizes_are_compared_on_a_corpus_that_is_not_there_yet():
    arguments = ("big", "750m", "train.epochs=3", *H100, 16)
    assert "--pairs" in refused("plan", *arguments)
    big, larger = planned(*arguments, "--pairs=1e8")
    assert (big["config"], larger["steps"]) == ("big", pytest.approx(3 * 1e8 * 28 / 131072, abs=1))
    assert larger["forecast"]["passes"] == pytest.approx(3, abs=0.01)
    rows = manyheads("plan", *arguments, "--pairs=1e8").out.splitlines()[2:4]
    assert [row.split()[:2] for row in rows] == [[plan["config"], f"{plan['parameters']:,}"] for plan in (big, larger)]


def test_a_plan_in_minutes_has_the_steps_that_its_best_layout_makes_in_them():
    (plan,) = planned("big", "train.minutes=600", *H100, 8)
    assert plan["layouts"][0]["gpu_hours"] == pytest.approx(80, rel=1e-3)
    assert plan["forecast"]["tokens"] == plan["steps"] * 25_000
