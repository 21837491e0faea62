"""Snapshots on pretend nodes, each of which is some real processes with a folder of their own."""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.harness import ROOT, assert_follows, assert_same_state, at_step, flip_a_bit, layout, saved_steps

from manyheads.training.snapshots import Snapshots

sys.path.insert(0, str(ROOT / "benchmarks"))
import recovery_soak
from pretend_nodes import PretendJob, memory_of

SETTINGS = ("train.steps=14", "train.checkpoint_every=6", "train.validate_every=14")
RUN = Path("runs/small")


def waiting_for_saves():
    """So that a snapshot is taken at every step that has no checkpoint."""
    is_due = Snapshots.is_due
    Snapshots.is_due = lambda self, step: (self._checkpoints.finish(), is_due(self, step))[1]


def dying_in(number):
    def die(trainer, step):
        if step.number == number:
            trainer.grid.world.gather(None)
            os.kill(os.getpid(), signal.SIGKILL)

    def before():
        waiting_for_saves()
        take = Snapshots.take
        Snapshots.take = lambda self, *given: (take(self, *given), self._checkpoints.finish())
        at_step(die)()

    return before


def on_nodes(config, nodes, text, before=None, ranks_a_node=1):
    arguments = ["train", config, *SETTINGS, "train.snapshot_every=1", *layout(text)]
    job = PretendJob(Path.cwd(), list(nodes), ranks_a_node, arguments, before)
    assert job.finish() == (before is None), job.log
    return job.log


@pytest.fixture
def killed(small, made_once):
    """A run of three nodes that was killed in step 11, with what each node has kept."""

    def make(folder):
        arguments = ["train", small, *SETTINGS, "train.snapshot_every=1", "parallel.data=3", f"run_dir={folder / RUN}"]
        assert not PretendJob(folder, list("abc"), 1, arguments, dying_in(11)).finish()

    shutil.copytree(made_once("killed on three nodes", make), Path.cwd(), dirs_exist_ok=True)
    (RUN / ".lease").unlink()
    assert saved_steps(RUN) == [6]


def test_a_spare_node_goes_on_bit_for_bit_and_the_memory_is_freed_at_the_end(small, unbroken, killed):
    assert "Resuming from step 10" in on_nodes(small, "acd", "data=3")
    assert_same_state(RUN, unbroken(*SETTINGS, "parallel.data=3"))
    assert not any(memory_of(Path(), node).exists() for node in "acd")
    assert 10 not in saved_steps(RUN)[:-2]  # it is only to resume from, so the average is an unbroken run's


def test_the_nodes_that_are_left_go_on_in_another_layout(small, unbroken, killed):
    assert "Resuming from step 10" in on_nodes(small, "bc", "tensor=2 pipeline=2", ranks_a_node=2)
    assert_follows(RUN, unbroken(*SETTINGS, "parallel.data=3"))


def test_a_damaged_snapshot_gives_way_to_the_one_before(small, killed):
    (newest,) = (path for path in memory_of(Path(), "a").glob("0-*.note") if '"step": 10' in path.read_text())
    flip_a_bit(newest.with_suffix(".values"))
    assert "Resuming from step 9" in on_nodes(small, "ac", "data=2")


def test_if_a_state_and_its_copy_are_both_lost_the_checkpoint_serves(small, killed):
    log = on_nodes(small, "cd", "data=2")
    assert "No snapshot can be used" in log and "Resuming from step 6" in log


def test_snapshots_of_other_settings_are_not_used(small, killed):
    arguments = ["train", small, *SETTINGS, "optimizer.lr=0.001", "parallel.data=2", "--change"]
    job = PretendJob(Path.cwd(), list("ab"), 1, arguments)
    assert job.finish() and "Resuming from step 6" in job.log


def test_a_new_run_in_the_same_place_does_not_take_up_the_old_ones(small, killed):
    shutil.rmtree(RUN)
    assert "Resuming" not in on_nodes(small, "ab", "data=2")


def test_a_node_without_room_turns_them_off_for_all(small):
    Path("memory").mkdir()
    memory_of(Path(), "b").touch()
    assert "There are no snapshots" in on_nodes(small, "ab", "data=2")


@pytest.mark.parametrize("pattern", ["", "*.values"], ids=["folder", "files"])
def test_if_they_are_cleared_away_training_goes_on_without_them(small, pattern):
    def clear(trainer, step):
        folder = memory_of(Path(), "b")
        if step.number == 3 and trainer.grid.is_main:
            for path in list(folder.glob(pattern)) if pattern else [folder]:
                path.rename(f"cleared-{path.name}")

    def before():
        waiting_for_saves()
        at_step(clear)()

    arguments = ["train", small, *SETTINGS, "train.snapshot_every=1", "parallel.data=2"]
    job = PretendJob(Path.cwd(), list("ab"), 1, arguments, before)
    assert job.finish() and job.log.count("There are no more snapshots") == 1


def test_the_interval_follows_from_the_cost(small):
    def costing_two_milliseconds():
        waiting_for_saves()
        Snapshots.cost = property(lambda _: 0.002, lambda *_: None)
        take = Snapshots.take
        Snapshots.take = lambda self, *given: (print("taken at", time.monotonic()), take(self, *given))

    arguments = ["train", small, "train.steps=100", "train.checkpoint_every=0", "train.validate_every=0"]
    job = PretendJob(Path.cwd(), ["a"], 1, arguments, costing_two_milliseconds)
    assert job.finish()
    pauses = np.diff(list(map(float, re.findall(r"taken at (\S+)", job.log))))
    assert len(pauses) and min(pauses) > 0.19


def test_seeded_faults_repeat_no_example_and_skip_none(small, tmp_path):
    settings = ["train.checkpoint_every=10", "train.snapshot_every=2", "train.validate_every=0"]
    report = recovery_soak.soak(small, settings, tmp_path, 6, seed=1)
    assert report.has_the_same_examples and report.largest_difference < 1e-3 and report.from_snapshots
