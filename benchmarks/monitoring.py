"""The share of a run's time that goes to monitoring at its defaults, timed inside one run.

python benchmarks/monitoring.py [key=value ...]
"""

import functools
import sys
import tempfile
import time
from collections import Counter
from typing import Any

from manyheads.config.loading import load_config
from manyheads.ranks.job import LocalJob
from manyheads.training import loop
from manyheads.training.callbacks.tracking import Tracking
from manyheads.training.memory_checks import MemoryChecks
from manyheads.training.monitor import Monitor
from manyheads.training.trainer import Trainer
from manyheads.training.validation import Validator
from manyheads.workflow import stages

# The quickstart's steps are short, which makes it a hard case. Its intervals are put back to the defaults.
DEFAULTS = "train.steps=1000 train.validate_every=1000 train.checkpoint_every=1000"
seconds: Counter[str] = Counter()


def time_calls(owner: Any, name: str, label: str, sign: int = 1) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments)
        seconds[label] += sign * (time.perf_counter() - start)
        return result

    setattr(owner, name, timed)


def main() -> None:
    time_calls(Trainer, "update", "steps")
    time_calls(Monitor, "update", "around the steps, with the wait for data")
    time_calls(Trainer, "update", "around the steps, with the wait for data", -1)
    time_calls(MemoryChecks, "seal", "checksums")
    time_calls(MemoryChecks, "inspect", "checksums")
    time_calls(Monitor, "step_metrics", "scalars")
    time_calls(Tracking, "on_step", "scalars")
    time_calls(Monitor, "layer_metrics", "layer norms")
    time_calls(Validator, "_samples", "samples and attention maps")
    time_calls(Tracking, "on_validation", "samples and attention maps")
    run_loop = loop.Loop.run

    def report(running: loop.Loop) -> None:
        seconds.clear()
        run_loop(running)
        steps = seconds.pop("steps")
        for label, spent in [*seconds.items(), ("all", seconds.total())] if running.trainer.grid.is_main else []:
            print(f"{label}: {spent / steps:.2%} of the steps' time")

    loop.Loop.run = report
    with tempfile.TemporaryDirectory() as run:
        stages.train(load_config("quickstart", [*DEFAULTS.split(), *sys.argv[1:], f"run_dir={run}"]), LocalJob())


if __name__ == "__main__":
    main()
