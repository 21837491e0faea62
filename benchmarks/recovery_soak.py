"""Hit a run of several pretend nodes with seeded faults, go on each time in another layout, and compare the result.

python benchmarks/recovery_soak.py [--faults 200] [--seed 0]

The run's examples are compared with an unbroken run's by their place in the data after each step, which the examples
follow from, and by each step's tokens. Its losses are compared too, so they show a state that was wrongly restored.
"""

import argparse
import importlib
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pretend_nodes import PretendJob

from manyheads.checkpoint.launches import launches_of
from manyheads.training.metrics_file import METRICS_FILE, read_metrics
from manyheads.workflow.stages import TRAINING_MODULES

DEFAULTS = """
model.d_model=32 model.d_ff=64 model.dropout=0.1 model.activation=gelu train.batch_tokens=400 train.precision=fp32
train.micro_batch_tokens=100 train.log_every=1 train.checkpoint_every=10 train.snapshot_every=2 train.validate_every=0
optimizer.name=adamw optimizer.schedule=inverse_sqrt optimizer.lr=0.001
"""
NODES = ["a", "b", "c", "d"]
LAYOUTS = [  # nodes, ranks on each, and keys of `parallel`
    (3, 1, "data=3"),
    (2, 1, "data=2 zero=3"),
    (2, 1, "pipeline=2"),
    (3, 1, "pipeline=3"),
    (2, 2, "tensor=2 data=2 zero=2"),
    (4, 1, "pipeline=2 data=2"),
]
MOMENTS = ["step", "step", "snapshot", "checkpoint", "recovery", "start"]
FAULTS = ["rank", "rank", "node", "node", "two nodes"]


class Report(NamedTuple):
    moments: Counter[str]
    faults: Counter[str]
    from_snapshots: int  # recoveries
    steps: int
    has_the_same_examples: bool
    largest_difference: float  # of a step's loss, as a share of the unbroken run's


def wait_for(condition: Callable[[], object], job: PretendJob) -> None:
    while not condition():
        if not job.is_running:
            raise RuntimeError(f"the run ended by itself:\n{job.log[-3000:]}")
        time.sleep(0.001)


def reach(moment: str, job: PretendJob, folder: Path, rng: random.Random) -> str:
    """Wait for a moment, and return it. There is a recovery to hit only if the launch before has left a snapshot."""

    def is_saving() -> bool:
        return any((folder / "hit").glob("checkpoints/.step-*.partial/*"))

    def notes() -> set[Path]:
        return set(folder.glob("memory/*/*.note"))

    if moment == "start":
        time.sleep(rng.uniform(0, 1))
        return moment
    if moment == "recovery":
        wait_for(lambda: is_saving() or "Training " in job.log, job)
        return "start" if "Training " in job.log else moment
    steps = rng.randint(1, 8)
    wait_for(lambda: job.log.count("\nstep ") >= steps, job)
    if moment == "checkpoint":
        wait_for(is_saving, job)
    elif moment == "snapshot":
        before = notes()
        wait_for(lambda: notes() != before, job)
    time.sleep(rng.uniform(0, 0.1 if moment == "step" else 0.003))
    return moment


def soak(config: str | Path, overrides: list[str], folder: Path, count: int, seed: int) -> Report:
    for module in TRAINING_MODULES:
        importlib.import_module(module)
    rng = random.Random(seed)

    def start(run: str, steps: int, nodes: list[str], ranks_a_node: int, layout: str) -> PretendJob:
        settings = [f"run_dir={folder / run}", f"data.dir={folder / 'data'}", f"train.steps={steps}"]
        settings += [f"parallel.{key}" for key in f"data=1 {layout}".split()]
        return PretendJob(folder, nodes, ranks_a_node, ["train", config, *overrides, *settings])

    def train_to(steps: int, run: str, nodes: list[str], layout: str) -> None:
        job = start(run, steps, nodes, 1, layout)
        if not job.finish(seconds=3600):
            raise RuntimeError(f"the run failed:\n{job.log[-3000:]}")

    train_to(1, "unbroken", NODES[:1], "")  # which prepares the data
    moments: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    nodes = list(NODES)
    for _ in range(count):
        size, ranks_a_node, layout = rng.choice(LAYOUTS)
        job = start("hit", 10**7, nodes[:size], ranks_a_node, layout)
        moments[reach(rng.choice(MOMENTS), job, folder, rng)] += 1
        fault = rng.choice(FAULTS)
        faults[fault] += 1
        if fault == "rank":
            rng.choice(job.ranks).kill()
        for node in rng.sample(nodes[:size], {"rank": 0, "node": 1, "two nodes": 2}[fault]):
            job.lose(node)
            nodes.append(nodes.pop(nodes.index(node)))  # it comes back empty, as the last spare
        job.finish(grace=0)
    steps = max((launch.step for launch in launches_of(folder / "hit")), default=0) + 20
    train_to(steps, "hit", nodes[:2], "data=2")
    train_to(steps, "unbroken", NODES[:1], "")

    hit, unbroken = (read_metrics(folder / run / METRICS_FILE) for run in ("hit", "unbroken"))
    places = [[(row["step"], row["train/epoch"], row["train/tokens"]) for row in rows] for rows in (hit, unbroken)]
    differences = (abs(one["train/loss"] / other["train/loss"] - 1) for one, other in zip(hit, unbroken, strict=False))
    from_snapshots = (folder / "log").read_text().count("from the snapshots")
    return Report(moments, faults, from_snapshots, steps, places[0] == places[1], max(differences))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report = soak("quickstart", DEFAULTS.split(), Path(scratch), options.faults, options.seed)
    print(report)
    sys.exit(not report.has_the_same_examples)
