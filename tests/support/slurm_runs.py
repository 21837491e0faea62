"""Submitting runs to the cluster of `slurm_cluster.py`, and following them."""

import json
import re
from pathlib import Path

import yaml

from support.harness import steps_done, wait_until


def try_submit(slurm, config, run, *arguments, **settings):
    Path("cluster.yaml").write_text(
        yaml.safe_dump({"time_limit": "30", "save_seconds": 120, "cpus_per_node": 1} | settings)
    )
    return slurm.manyheads("submit", config, f"run_dir={run}", *arguments, "--cluster", "cluster.yaml")


def submit(slurm, config, run, *arguments, **settings):
    """The ids of the jobs, by stage."""
    outcome = try_submit(slurm, config, run, *arguments, **settings)
    assert outcome.code == 0, outcome.err
    return dict(re.findall(r"(\w+) as job (\d+)", outcome.out))


def wait_for_the_end(slurm):
    wait_until(lambda: not slurm.queue(), 600, pause=0.5)


def status(slurm, run):
    return [json.loads(line) for line in slurm.manyheads("status", run, "--json").out.splitlines()]


def log_of(run):
    return "".join(path.read_text() for path in sorted(run.glob("logs/train-*.out")))


def trains_on(slurm, run, attempt):
    """Wait until this attempt has made a few steps."""
    wait_until(lambda: "\nstep " in "".join(log_of(run).split("=== attempt")[attempt:]), 200)
    first = steps_done(run)
    wait_until(lambda: steps_done(run) > first + 1)
    return slurm.ranks(run)


def send(ranks, number):
    for rank in ranks:
        rank.send_signal(number)
