"""What snapshots cost: `base` on two pretend nodes, and then one rank's work among 8 and among 1,024 simulated ranks.

python benchmarks/snapshots.py [key=value ...]

A snapshot is taken at every fourth step, so that the steps beside it can be compared with the others in the same run.
`auto` takes one less often. The corpus is the quickstart's synthetic one, with a vocabulary of its size.
"""

import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from pretend_nodes import PretendJob

from manyheads.config.train import SNAPSHOT_SHARE
from manyheads.training.loop import Loop
from manyheads.training.snapshots import Snapshots
from manyheads.training.trainer import Stored

EVERY = 4
BASE = """
model.encoder_layers=6 model.decoder_layers=6 model.d_model=512 model.d_ff=2048 model.heads=8 optimizer.name=adamw
optimizer.lr=0.0001 train.batch_tokens=4096 train.micro_batch_tokens=2048 train.steps=41 train.validate_every=0
train.checkpoint_every=0 parallel.data=2
"""
VALUES_A_TENSOR = 50_000
TENSORS = 500


def timing_steps() -> None:
    take_step = Loop._take_step
    starts = []
    costs = []

    def timed(loop: Loop) -> tuple:
        starts.append(time.perf_counter())
        costs.append(loop.snapshots.cost)
        if len(starts) == loop.trainer.plan.train.steps and loop.trainer.grid.is_main:
            report(starts, costs, loop.clock.launch.seconds)
        return take_step(loop)

    Loop._take_step = timed


def report(starts: list[float], costs: list[float], seconds: dict[str, float]) -> None:
    # The snapshot is copied at the end of one step, and sent during the next. Both slots' first uses are left out.
    firsts = range(3 * EVERY - 1, len(starts) - EVERY, EVERY)
    beside = statistics.median(starts[first + 2] - starts[first] for first in firsts)
    apart = statistics.median(starts[first + 4] - starts[first + 2] for first in firsts)
    cost = statistics.median(costs[3 * EVERY :])
    print(f"A step takes {apart / 2:.2f} s, and a snapshot adds {beside - apart:.3f} s to the two beside it.")
    print(f"The rank measures {cost:.3f} s, so `auto` takes one every {cost / SNAPSHOT_SHARE:.0f} s,", end=" ")
    print(f"and they cost {(beside - apart) / cost * SNAPSHOT_SHARE:.2%} of the speed.")


@dataclass
class SimulatedRanks:
    """Every other rank sends this one what it is sent. No network carries anything."""

    size: int
    rank: int = 1
    messages: list[int] = field(default_factory=list)

    def shift(self, sent: torch.Tensor, received: torch.Tensor, _distance: int) -> None:
        self.messages.append(received.copy_(sent).nbytes)

    def shifted(self, value: object, _distance: int) -> object:
        self.messages.append(0)
        return value

    def max_(self, tensor: torch.Tensor) -> torch.Tensor:
        self.messages.append(tensor.nbytes)
        return tensor


def one_ranks_work(folder: Path, ranks: int) -> str:
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    parts = [
        Stored("weights", str(n), (ranks * VALUES_A_TENSOR,), 0, torch.rand(VALUES_A_TENSOR)) for n in range(TENSORS)
    ]
    trainer = SimpleNamespace(stored=lambda: parts, config=SimpleNamespace(train=SimpleNamespace(snapshot_every=1)))
    world = SimulatedRanks(ranks)
    checkpoints = SimpleNamespace(world=world, in_background=lambda save, *arguments: save(*arguments))
    snapshots = Snapshots(trainer, checkpoints, folder, "launch", 0)
    seconds = []
    for step in range(20):
        world.messages.clear()
        start = time.perf_counter()
        snapshots.take(SimpleNamespace(step=step), lambda: None)
        seconds.append(time.perf_counter() - start)
    sent = f"{len(world.messages)} exchanges of {sum(world.messages):,} bytes"
    return f"Among {ranks:,} ranks: {1000 * statistics.median(seconds):.0f} ms, and {sent}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, tempfile.TemporaryDirectory() as run:
        settings = [*BASE.split(), f"train.snapshot_every={EVERY}", *sys.argv[1:], f"run_dir={run}"]
        job = PretendJob(Path(memory), ["a", "b"], 1, ["train", "quickstart", *settings], timing_steps)
        print("\n".join(job.log.splitlines()[-4:]) if job.finish(seconds=3600) else job.log)
        for count in (8, 1024):
            print(one_ranks_work(Path(memory, "simulated"), count))
