"""Peak memory of a rank in each phase of a run, by layout, beside what its share of the model should take.

python benchmarks/memory.py [key=value ...]

Linux only. The figure is the kernel's high-water mark of resident memory, less that of a rank with no model,
for the rank where it is largest. The batch is small, so that the model's state dominates.
"""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from manyheads.checkpoint.average import average
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.model.description import describe
from manyheads.parallel.grid import Grid
from manyheads.ranks.job import LocalJob
from manyheads.workflow.stages import TRAINING_MODULES, prepare_and_choose_layout

DEFAULTS = """
model.d_model=768 model.d_ff=3072 model.heads=12 model.encoder_layers=8 model.decoder_layers=8
train.batch_tokens=160 train.micro_batch_tokens=48 parallel.data=1 train.precision=fp32
"""
LAYOUTS = ["", "tensor=2", "tensor=4", "pipeline=2", "pipeline=4"]
LAYOUTS += [f"data=4 zero={zero}" for zero in (1, 2, 3)] + ["tensor=2 pipeline=2 data=2"]
PHASES = ["start", "step", "save", "load"]


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@contextmanager
def peak(results: dict[str, float], phase: str, baseline: float) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    yield
    results[phase] = megabytes("VmHWM") - baseline


def measure(config: Config, grid: Grid) -> dict[str, float]:
    from manyheads.training.checkpoints import Checkpoints
    from manyheads.training.trainer import Trainer

    run = RunFolder(config.run_dir)
    results = {}
    baseline = megabytes("VmRSS")
    with peak(results, "start", baseline):
        trainer = Trainer(config, grid)
        trainer.start_afresh()
    checkpoints = Checkpoints(run, run.lease(), trainer)
    steps = trainer.steps(0, 0)
    progress = Progress(data_fingerprint="", scheduled=True)
    for progress.step in (1, 2):
        with peak(results, "step", baseline):
            trainer.update(next(steps))
        with peak(results, "save", baseline):
            checkpoints.save(progress, in_background=False)
            checkpoints.finish()
    with peak(results, "load", baseline):
        checkpoints.restore(progress)
    everyone = grid.world.gather(results)
    return {phase: max(results[phase] for results in everyone) for phase in PHASES}


def bytes_a_parameter(zero: int, data: int) -> tuple[float, float]:
    """At rest, and with gradients. In fp32 DeepSpeed keeps a working copy (4) beside the weights and moments (12)."""
    at_rest = 12 / data + 4 / (data if zero == 3 else 1)
    return at_rest, at_rest + 4 / (data if zero > 1 else 1)


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed tensors go back to the kernel, and so do not count
    ctypes.CDLL(None).mallopt(-3, 65536)
    print(
        "| Layout | Theory: at rest | Theory: with gradients | " + " | ".join(map(str.title, PHASES)) + " | Average |"
    )
    print("|---" * (len(PHASES) + 4) + "|")
    for text in LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            overrides = [*DEFAULTS.split(), *sys.argv[1:], *(f"parallel.{word}" for word in text.split())]
            config = load_config("quickstart", [*overrides, f"run_dir={scratch}"])
            job = LocalJob()
            layout = prepare_and_choose_layout(config, job)
            results = job.on_ranks(partial(measure, config), layout, TRAINING_MODULES)
            with peak(results, "average", megabytes("VmRSS")):
                average(config.model_copy(update={"average": config.average.model_copy(update={"last": 2})}))
        parameters = describe(config.resolved_model(), config.data.vocab_size).parameter_count()
        share = parameters / (layout.tensor * layout.pipeline) / 2**20
        theory = [share * size for size in bytes_a_parameter(config.parallel.zero, layout.data)]
        print(
            f"| {text or 'one process'} | "
            + " | ".join(f"{size:,.0f}" for size in [*theory, *results.values()])
            + " |",
            flush=True,
        )
    print(f"MiB; {parameters:,} parameters in fp32")


if __name__ == "__main__":
    main()
