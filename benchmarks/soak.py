"""Kill a multi-rank run at seeded random moments, and compare its final state with an unbroken run's.

python benchmarks/soak.py [--kills 50] [--seed 0] [key=value ...]
"""

import argparse
import importlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import psutil

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorReader
from manyheads.cli import main as manyheads
from manyheads.training.metrics_file import METRICS_FILE, read_metrics
from manyheads.workflow.stages import TRAINING_MODULES

DEFAULTS = """
model.d_model=32 model.d_ff=64 model.dropout=0.1 train.batch_tokens=400 train.micro_batch_tokens=100 train.log_every=1
train.checkpoint_every=2 train.validate_every=10 train.valid_beam=0 train.best_by=loss
parallel.tensor=2 parallel.pipeline=2 parallel.data=2
"""


class Report(NamedTuple):
    kills: int
    moments: Counter[str]
    half_written: int  # kills that left a checkpoint half written or half removed
    steps: int
    identical: bool


def start(arguments: list[str], log: Path) -> BaseProcess:
    def command() -> None:
        os.setsid()
        sys.stderr = log.open("a", buffering=1)
        os.dup2(sys.stderr.fileno(), 2)
        manyheads(arguments)

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    return process


def wait_for(condition: Callable[[], object], process: BaseProcess, log: Path) -> None:
    while not condition():
        if not process.is_alive():
            raise RuntimeError(f"the run ended by itself:\n{log.read_text()[-2000:]}")
        time.sleep(0.001)


def kill_once(arguments: list[str], run: RunFolder, log: Path, rng: random.Random) -> str:
    """Start the run and send KILL to all its processes, or to one: as it starts, as it trains, or as it saves."""
    moment = rng.choice(["start", "step", "step", "save", "save"])
    process = start(arguments, log)
    wait_for(lambda: psutil.Process(process.pid).children(), process, log)
    if moment != "start":
        lines = log.read_text().count("\nstep ")
        wait_for(lambda: log.read_text().count("\nstep ") > lines, process, log)
    if moment == "save":
        saved = run.steps()[-1:]
        if rng.random() < 0.5:  # let one save through, so that the run advances
            wait_for(lambda: run.steps()[-1:] != saved, process, log)
        wait_for(lambda: list(run.path.glob("checkpoints/.step-*/*")), process, log)
    time.sleep(rng.uniform(0, {"start": 1.5, "step": 0.7, "save": 0.02}[moment]))
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    for victim in family if rng.random() < 0.6 else [family[int(rng.random() * len(family))]]:
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL)
    process.join()
    psutil.wait_procs(family[1:], timeout=30)
    return moment


def final_state(run: RunFolder) -> tuple[dict[str, bytes], list]:
    readers = [TensorReader(run.checkpoint(run.steps()[-1]), kind) for kind in (WEIGHTS, OPTIMIZER)]
    losses = [(row["step"], row.get("train/loss")) for row in read_metrics(run / METRICS_FILE)]
    return {name: reader.read(name).tobytes() for reader in readers for name in reader.index.tensors}, losses


def soak(config: str | Path, overrides: list[str], folder: Path, kills: int, seed: int) -> Report:
    for module in ("accelerate", *TRAINING_MODULES):
        importlib.import_module(module)
    folder.mkdir(exist_ok=True)
    rng = random.Random(seed)
    log = folder / "log"
    log.touch()
    killed = RunFolder(folder / "killed")
    unbroken = RunFolder(folder / "unbroken")

    def arguments(run: RunFolder, steps: int) -> list[str]:
        # The schedule must not depend on the count of steps, which is only settled after the kills.
        settings = [f"data.dir={folder / 'data'}", "optimizer.schedule=inverse_sqrt", f"train.steps={steps}"]
        return ["train", str(config), *overrides, f"run_dir={run.path}", *settings]

    moments: Counter[str] = Counter()
    half_written = 0
    for _ in range(kills):
        moments[kill_once(arguments(killed, 10**7), killed, log, rng)] += 1
        half_written += bool(list(killed.path.glob("checkpoints/.step-*")))
    steps = max(killed.steps(), default=0) + 5
    for run in (killed, unbroken):
        process = start(arguments(run, steps), log)
        process.join()
        if process.exitcode:
            raise RuntimeError(f"the run failed:\n{log.read_text()[-2000:]}")
    return Report(moments.total(), moments, half_written, steps, final_state(killed) == final_state(unbroken))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report = soak("quickstart", DEFAULTS.split() + options.overrides, Path(scratch), options.kills, options.seed)
    print(report)
    sys.exit(not report.identical)
