"""Against a real SLURM: see slurm_cluster.py."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.chain import BACK_TRANSLATED, mono_text, write_reverse_config
from support.harness import (
    ROOT,
    assert_follows,
    assert_same_state,
    layout,
    metric,
    saved_steps,
    steps_done,
    stored_pairs,
    wait_until,
)
from support.slurm_runs import log_of, send, status, submit, trains_on, try_submit, wait_for_the_end

pytestmark = pytest.mark.slurm

LONG = ("train.steps=150", "train.checkpoint_every=25", "train.validate_every=150")
TWO_NODES = ("--nodes", 2, "parallel.data=auto")


@pytest.fixture
def run(submitted):
    return submitted


def test_raw_text_to_scores_with_a_pipeline_across_nodes_and_a_tensor_split_within(
    slurm, project, unbroken, run, monkeypatch
):
    """It is submitted from within another job, by a user whose profile sets sbatch's defaults."""
    inherited = {"SLURM_MEM_PER_CPU": "1", "SLURM_MEM_PER_NODE": "1", "SLURM_ARRAY_TASK_ID": "3"}
    for name, value in (inherited | {"SBATCH_PARTITION": "absent", "SBATCH_JOB_NAME": "other"}).items():
        monkeypatch.setenv(name, value)
    run = run / "a b 'c' \"d\" $(touch e) `f` %j #;*"
    jobs = submit(
        slurm,
        project,
        run,
        "--nodes",
        2,
        *layout("tensor=2 pipeline=2"),
        ranks_per_node=2,
        network_interface="eth0",
        partition="main",
        prepare={"nodes": 2},
        evaluate={"nodes": 2},
    )
    assert list(jobs) == ["prepare", "train", "evaluate"]
    again = try_submit(slurm, project, run, *layout("tensor=2 pipeline=2"), ranks_per_node=2, partition="main")
    assert (again.code, "already queued or running" in again.err) == (2, True)
    ranks = wait_until(lambda: len(ranks := slurm.ranks(run)) == 4 and ranks)
    assert [rank.environ()["SLURMD_NODENAME"] for rank in ranks] == ["node1", "node1", "node2", "node2"]
    assert ranks[3].environ()["TRITON_CACHE_DIR"].startswith("/tmp/")
    assert ranks[3].environ()["MANYHEADS_SAVE_MINUTES"] == "30"
    wait_for_the_end(slurm)
    assert_follows(run, unbroken())
    assert "Checked 2 nodes" in log_of(run)
    scores = json.loads((run / "scores.json").read_text())["held-out"]
    (found,) = status(slurm, run)
    assert (found["state"], found["step"], found["restarts"], found["last_error"]) == ("finished", 20, 0, None)
    assert found["test_bleu"] == {"held-out": [scores["bleu"], scores["signature"]]}
    assert found["loss"] == metric(run, "train/loss")[20]
    assert not Path("e").exists()


def test_a_time_limit_warning_costs_no_step(slurm, small, unbroken, run):
    job = submit(slurm, small, run, *TWO_NODES, *LONG)["train"]
    ranks = trains_on(slurm, run, 1)
    send(ranks, signal.SIGSTOP)  # SLURM looks at time limits twice a minute, and this run is shorter than that
    (found,) = status(slurm, run)
    assert (found["state"], found["jobs"]["evaluate"]["state"]) == ("training", "PENDING")
    assert found["seconds_left"] > 0
    slurm.ask(f"scontrol update JobId={job} TimeLimit=2")
    wait_until(lambda: list(run.glob("slurm/attempts/*/0/stop")))
    slurm.ask(f"scontrol update JobId={job} TimeLimit=30")
    send(ranks, signal.SIGCONT)
    wait_for_the_end(slurm)
    assert_ends_as_unbroken(slurm, run, unbroken, repeated_steps=False)


def test_a_launcher_that_fails_once_training_is_done_costs_no_restart(slurm, small, run):
    Path("python").write_text(f'#!/bin/bash\n{sys.executable} "$@" || exit\n[[ $2 != torch.* ]] || exit 7\n')
    Path("python").chmod(0o755)
    submit(slurm, small, run, "train.steps=2", python=str(Path("python").absolute()))
    wait_for_the_end(slurm)
    assert "exit code 7" in log_of(run)
    (found,) = status(slurm, run)
    assert (found["state"], found["restarts"]) == ("finished", 0)


def test_a_job_that_misses_the_warning_is_requeued_at_the_limit(slurm, small, unbroken, run):
    job = submit(slurm, small, run, *TWO_NODES, *LONG, setup=["((number > 0)) || trap : USR1"])["train"]
    send(trains_on(slurm, run, 1), signal.SIGSTOP)  # SLURM sends CONT with its TERM
    slurm.ask(f"scontrol update JobId={job} TimeLimit=1")
    # The log says so first, while SLURM still counts the job as finished and refuses to change it.
    wait_until(lambda: " Restarts=1 " in slurm.ask(f"scontrol show job {job}"), 200, pause=0.3)
    slurm.ask(f"scontrol update JobId={job} TimeLimit=30")
    wait_for_the_end(slurm)
    assert "DUE TO TIME LIMIT" in log_of(run) and "Requeueing" in log_of(run)
    assert_ends_as_unbroken(slurm, run, unbroken, repeated_steps=False)


def assert_ends_as_unbroken(slurm, run, unbroken, repeated_steps, restarts=1):
    assert_same_state(run, unbroken("parallel.data=2", *LONG))
    (found,) = status(slurm, run)
    assert (found["state"], found["restarts"]) == ("finished", restarts)
    if not repeated_steps:
        assert re.findall(r"(?m)^step (\d+)/", log_of(run)) == [str(step) for step in range(1, 151)]
        assert found["last_error"] is None


@pytest.mark.parametrize("partition", ["main", pytest.param("graceful", marks=pytest.mark.slow)])
def test_pre_emption_costs_no_step(slurm, small, unbroken, run, partition):
    submit(slurm, small, run, *TWO_NODES, *LONG, partition=partition)
    trains_on(slurm, run, 1)
    slurm.ask("sbatch --partition=urgent --nodes=2 --exclusive --output=urgent.txt --wrap='echo ran'")
    wait_for_the_end(slurm)
    assert Path("urgent.txt").read_text() == "ran\n"
    assert_ends_as_unbroken(slurm, run, unbroken, repeated_steps=False)


def test_if_the_batch_scripts_node_is_lost_another_saves_the_snapshots_and_requeues(slurm, small, unbroken, run):
    submit(slurm, small, run, *TWO_NODES, *LONG, "train.snapshot_every=1", "train.checkpoint_every=0")
    wait_until(lambda: steps_done(run) > 27, 200)
    slurm.kill_node("node1")  # with the batch script, rank 0 and the lease
    try:
        wait_until(lambda: "Requeueing" in log_of(run), 400, pause=0.5)
    finally:
        slurm.start_node("node1")
    wait_for_the_end(slurm)
    (saved,) = re.findall(r"Saved step (\d+) from the snapshots", log_of(run))
    assert f"Resuming from step {saved}\n" in log_of(run) and not slurm.snapshots_left()
    assert_ends_as_unbroken(slurm, run, unbroken, repeated_steps=True)


@pytest.mark.slow
def test_a_hung_rank_is_named_and_the_ranks_start_again(slurm, small, unbroken, run):
    timeout = "parallel.timeout_seconds=40"  # a rank's imports must fit in it, while other tests share the cores
    submit(slurm, small, run, *TWO_NODES, *LONG, timeout)
    send(trains_on(slurm, run, 1)[1:], signal.SIGSTOP)
    wait_for_the_end(slurm)
    assert "rank 1 does not answer" in status(slurm, run)[0]["last_error"]
    assert_ends_as_unbroken(slurm, run, unbroken, repeated_steps=True, restarts=0)
    (record,) = run.glob("logs/flight-records/*/gloo-0.json")
    assert any("all_reduce" in entry["profiling_name"] for entry in json.loads(record.read_bytes())["entries"])


@pytest.mark.slow
def test_a_run_is_cancelled_on_two_nodes_twice_and_finished_on_one(slurm, small, unbroken, run):
    for attempt in (1, 2):
        jobs = submit(slurm, small, run, *TWO_NODES, *LONG)
        trains_on(slurm, run, attempt)
        assert (slurm.manyheads("cancel", run) if attempt == 1 else slurm.run("scancel", jobs["train"])).code == 0
        wait_for_the_end(slurm)
        (found,) = status(slurm, run)
        assert (found["state"], found["jobs"]["train"]["state"], found["restarts"]) == ("stopped", "CANCELLED", 0)
        assert saved_steps(run)[-1] == steps_done(run) < 150
    submit(slurm, small, run, "--nodes", 1, *LONG)
    wait_for_the_end(slurm)
    assert "data 1, ZeRO 1\nResuming from step" in log_of(run)
    assert_follows(run, unbroken("parallel.data=2", *LONG), loss=1e-3, grad_norm=5e-2)  # rounding grows over 150 steps
    assert (run / "scores.json").exists()


@pytest.mark.slow
def test_one_member_of_a_sweep_is_requeued_and_the_others_are_not(slurm, project, unbroken, run):
    jobs = submit(slurm, project, run, "--sweep", "seed=3,2,1", *LONG)
    members = [run / f"seed={seed}" for seed in (3, 2, 1)]
    wait_until(lambda: steps_done(members[2]), 200)
    slurm.ask(f"scancel --batch --signal=USR1 {jobs['train']}_2")  # the last task has the array's own id
    wait_for_the_end(slurm)
    assert [(found["state"], found["restarts"]) for found in status(slurm, run)] == [("finished", n) for n in (0, 0, 1)]
    assert_same_state(members[2], unbroken(*LONG))
    assert len({metric(member, "train/loss")[150] for member in members}) == 3
    assert len(list(Path().rglob("manifest.json"))) == 1


def first_node_at(address):
    lie = f'scontrol() {{ command scontrol "$@" | sed "s/NodeAddr=[^ ]*/NodeAddr={address}/"; }}'
    return {"setup": [lie], "max_retries": 0, "meet_seconds": 2}


@pytest.mark.parametrize(
    ("settings", "error", "ending"),
    [
        (first_node_at("localhost"), "on node node2, .* localhost is a loopback address", "after 1 fault "),
        (first_node_at("head"), r"node node2 cannot reach port \d+ of head", "after 1 fault "),
        ({"gpus_per_node": 1, "max_retries": 1}, r"node node\d has 0 working GPUs", "after 2 faults"),
        ({"network_interface": "ib9", "max_retries": 2}, r"node node\d has no network interface ib9", "after 3 faults"),
        ({"min_bandwidth": 1e6, "max_retries": 0}, r"slower than .* node node1 \(", "after 1 fault "),
        ({"setup": ["true", "module load nothing"]}, "set-up line failed: module ...", "set-up line failed"),
    ],
    ids=["loopback", "unreachable", "no GPU", "no interface", "slow link", "set-up"],
)
def test_a_bad_node_is_named_and_retries_are_bounded(slurm, small, run, settings, error, ending):
    submit(slurm, small, run, *TWO_NODES, **settings)
    wait_for_the_end(slurm)
    (found,) = status(slurm, run)
    assert re.search(error, found["last_error"])
    assert ending in log_of(run)
    assert (found["state"], found["step"], found["jobs"]["evaluate"]["state"]) == ("stopped", 0, "CANCELLED")


def test_attempts_that_save_nothing_are_bounded(slurm, small, run):
    submit(slurm, small, run, network_interface="ib9", max_stalls=2, sbatch=["--nodelist=node2"])
    wait_for_the_end(slurm)
    assert "Requeueing: no layout fits on 0 nodes" in log_of(run) and "2 attempts in a row" in log_of(run)


def test_a_node_that_does_not_share_the_run_folder_is_named(slurm, small, run):
    (slurmd,) = (process for process in slurm.processes("node2") if process.name() == "slurmd")
    on_node2 = ["nsenter", f"--target={slurmd.pid}", "--mount"]
    run.mkdir()
    subprocess.run([*on_node2, "mount", "-t", "tmpfs", "tmpfs", run], check=True)
    try:
        submit(slurm, small, run, *TWO_NODES, max_retries=0)
        wait_for_the_end(slurm)
    finally:
        subprocess.run([*on_node2, "umount", run], check=True)
    assert "node node2 cannot write to" in status(slurm, run)[0]["last_error"]
    assert "node node1" not in log_of(run)


def test_a_failed_prepare_ends_the_chain_and_shows_in_status(slurm, project, run):
    submit(slurm, project, run, "data.vocab_size=50000")
    wait_for_the_end(slurm)
    assert "data.vocab_size=50000 is too large" in slurm.manyheads("status", run).out


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"partition": "absent"}, "invalid partition"),
        ({"evaluate": {"partition": "absent"}}, "invalid partition"),
        ({"gpus_per_node": 8}, "Requested node configuration is not available"),
    ],
)
def test_a_refusal_gives_slurms_reason_and_queues_nothing(slurm, project, run, settings, reason):
    outcome = try_submit(slurm, project, run, "parallel.data=auto", **settings)
    assert (outcome.code, reason in outcome.err, slurm.queue(), run.exists()) == (2, True, [], False), outcome.err


def test_a_refusal_in_the_middle_of_the_chain_takes_back_the_rest(slurm, project, run, monkeypatch):
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        '#!/bin/bash\n[[ $* == *evaluate.sbatch ]] && set -- -p absent "$@"\nexec /usr/bin/sbatch "$@"'
    )
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    assert (try_submit(slurm, project, run).code, slurm.queue()) == (2, [])


def test_the_plain_script_runs_by_hand(slurm, small, unbroken, run, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    script = ROOT / "slurm" / "by-hand.sbatch"
    assert slurm.run("sbatch", "--nodes=2", script, small, f"run_dir={run}", "parallel.data=2").code == 0
    wait_for_the_end(slurm)
    assert_same_state(run, unbroken("parallel.data=2"))
    assert (run / "scores.json").exists()


@pytest.mark.slow
def test_back_translation_goes_through_a_pre_emption_and_a_corpus_is_translated_as_a_job(slurm, project, run):
    write_reverse_config(steps=100)
    jobs = submit(slurm, project, run, *TWO_NODES, BACK_TRANSLATED, "train.steps=4")
    assert jobs.keys() == {"translate", "prepare", "train", "evaluate"}
    trains_on(slurm, Path("runs/reverse").absolute(), 1)
    slurm.ask("sbatch --partition=urgent --nodes=2 --exclusive --output=urgent.txt --wrap='echo ran'")
    wait_until(lambda: not slurm.queue(), 900, pause=0.5)
    assert Path("urgent.txt").exists() and "Resuming from step" in log_of(Path("runs/reverse"))
    assert status(slurm, run)[0]["state"] == "finished"
    assert {target for source, target in stored_pairs() if source.startswith("<bt> ")} <= {*mono_text()}
    assert len(stored_pairs()) > 220

    flags = ("translate", run, "--input=test.en", "--precision=fp32", "--prefix", "$(it's)")
    queued = slurm.manyheads(*flags, "--output=queued.de", "--cluster", "cluster.yaml", "--nodes=2")
    assert queued.code == 0, queued.err
    wait_for_the_end(slurm)
    assert Path("queued.de").read_text() == slurm.manyheads(*flags).out
