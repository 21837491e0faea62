"""Going on within the allocation after a fault, on three nodes of a real SLURM."""

import re
import signal
import time
from datetime import datetime

import pytest
from support.harness import ROOT, assert_follows, assert_same_state, wait_until
from support.slurm_runs import log_of, status, submit, wait_for_the_end

pytestmark = pytest.mark.slurm

SETTINGS = ("train.steps=60", "train.checkpoint_every=30", "train.validate_every=60", "model.activation=gelu")


def steps_of(run):
    lines = (run / "steps").read_text().split("\n")[:-1] if (run / "steps").exists() else []
    return [(int(step), float(began), float(ended)) for step, began, ended in map(str.split, lines)]


def start(slurm, small, run, nodes, callback="Pace", **settings):
    """Submit a run, and return its training job's id once it has done 13 steps."""
    settings |= {"partition": "three", "env": {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}}
    own = (f"train.callbacks=[support.paced:{callback}]", "train.snapshot_every=4", f"parallel.data={nodes}")
    job = submit(slurm, small, run, "--nodes", nodes, *SETTINGS, *own, **settings)["train"]
    wait_until(lambda: len(steps_of(run)) >= 13, 300)
    return job


def assert_went_on(slurm, run, unbroken, known_at, recoveries=1):
    """It is the unbroken run, with no requeue and with few steps done again."""
    wait_for_the_end(slurm)
    (found,) = status(slurm, run)
    assert (found["state"], found["restarts"], found["recoveries"]) == ("finished", 0, recoveries)
    assert_follows(run, unbroken(*SETTINGS, "parallel.data=2"))
    steps = steps_of(run)
    again = len(steps) - 60
    seconds = next(ended for _, _, ended in steps if ended > known_at + 1) - known_at
    print(f"The next step came {seconds:.1f} s after the fault was known, and {again} were done again")
    assert again <= 10 * recoveries
    assert "from the snapshots" in log_of(run) and "Waiting for the lease" not in log_of(run)
    return found


@pytest.mark.parametrize(
    "victim", [pytest.param(1, marks=pytest.mark.slow), 0], ids=["on another node", "on the first node"]
)
def test_after_a_rank_is_killed_all_start_again_on_the_same_nodes(slurm, small, unbroken, submitted, victim):
    job = start(slurm, small, submitted, 3, mail_user="ann")
    slurm.ranks(submitted)[victim].send_signal(signal.SIGKILL)
    found = assert_went_on(slurm, submitted, unbroken, time.time())
    assert f"a rank was killed on node node{victim + 1}" in found["last_error"]
    assert "Leaving out" not in log_of(submitted)
    assert not slurm.snapshots_left()

    times = dict(re.findall(r"(StartTime|EndTime)=(\S+)", slurm.ask(f"scontrol show job {job}")))
    allocated = (datetime.fromisoformat(times["EndTime"]) - datetime.fromisoformat(times["StartTime"])).total_seconds()
    kept = {step: ended - began for step, began, ended in steps_of(submitted)}
    print(f"Goodput is {found['goodput']:.1%}, and {sum(kept.values()) / allocated:.1%} by SLURM's times")
    assert found["goodput"] == pytest.approx(sum(kept.values()) / allocated, abs=0.02)
    subjects = re.findall(r"Name=run (\w+) ", (slurm.folder / "mailbox").read_text())
    assert subjects[-2:] == ["recovered", "finished"]


@pytest.mark.parametrize(
    ("nodes", "spares", "fault"),
    [
        pytest.param(2, 1, "kill_node", marks=pytest.mark.slow),
        (3, 0, "kill_node"),
        pytest.param(3, 0, "cut_link", marks=pytest.mark.slow),
    ],
    ids=["with a spare", "with none", "its link is cut"],
)
def test_the_run_goes_on_without_a_lost_node(slurm, small, unbroken, submitted, nodes, spares, fault):
    start(slurm, small, submitted, nodes, spare_nodes=spares)
    getattr(slurm, fault)("node2")
    try:
        wait_until(lambda: "DOWN" in slurm.ask("scontrol show node node2"), pause=0.3)
        found = assert_went_on(slurm, submitted, unbroken, time.time())
    finally:
        slurm.kill_node("node2")
        slurm.start_node("node2")
    assert found["last_error"] == "SLURM has lost node node2"
    assert "again on 2 nodes: node1,node3" in log_of(submitted)
    assert f"\n  data: {nodes}\n" in (submitted / "config.yaml").read_text()
    assert (found["seconds_spent"]["idle_nodes"] > 0) == bool(spares)
    if spares:
        assert_same_state(submitted, unbroken(*SETTINGS, "parallel.data=2"))


@pytest.mark.slow
def test_a_node_whose_memory_flips_a_bit_is_named_and_left_out(slurm, small, unbroken, submitted):
    start(slurm, small, submitted, 2, "LyingNode", spare_nodes=1)
    wait_until(lambda: "Leaving out node node2" in log_of(submitted))
    found = assert_went_on(slurm, submitted, unbroken, time.time())
    assert "changed by themselves on rank 1 on node node2, by step 20" in found["last_error"]
    assert_same_state(submitted, unbroken(*SETTINGS, "parallel.data=2"))


@pytest.mark.slow
def test_with_no_layout_left_the_snapshots_are_saved_and_the_job_is_requeued_elsewhere(
    slurm, small, unbroken, submitted
):
    job = start(slurm, small, submitted, 1)
    for fault in (1, 2):
        (rank,) = wait_until(lambda: slurm.ranks(submitted))
        node = rank.environ()["SLURMD_NODENAME"]
        rank.send_signal(signal.SIGKILL)
        wait_until(lambda fault=fault: log_of(submitted).count("error: a rank was killed") == fault)
        done = len(steps_of(submitted))
        wait_until(lambda done=done: len(steps_of(submitted)) > done + 5, 200)
    assert slurm.ask(f"squeue --noheader --jobs={job} --format=%x") == node
    wait_for_the_end(slurm)
    assert status(slurm, submitted)[0]["restarts"] == 1
    assert len(steps_of(submitted)) <= 60 + 2 * 10
    assert_same_state(submitted, unbroken(*SETTINGS))
