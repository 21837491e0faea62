"""The planner beside measurements: its memory against the peak of tensors, its time against a published run.

python benchmarks/planner.py
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.parallel.grid import Grid
from manyheads.planner.candidate import Candidate
from manyheads.planner.hardware import Hardware
from manyheads.planner.memory import peak_memory
from manyheads.planner.speed import step_speed
from manyheads.planner.workload import Workload
from manyheads.ranks.job import LocalJob
from manyheads.workflow.stages import TRAINING_MODULES, prepare_and_choose_layout

SHAPE = """
model.d_model=256 model.d_ff=1024 model.encoder_layers=8 model.decoder_layers=8 model.dropout=0.1
train.batch_tokens=1000 train.micro_batch_tokens=260 parallel.data=1 train.precision=fp32
"""
LARGE = "model.norm_type=rms model.qk_norm=true model.activation=swiglu model.positions=rotary"
SIXTEEN_BITS = "train.batch_tokens=120 train.micro_batch_tokens=40"  # slow on a CPU without the instructions
WIDE = "model.d_model=512 model.d_ff=1536 model.encoder_layers=5 model.decoder_layers=2 model.norm=post"
CASES = [
    "",
    "train.micro_batch_tokens=1000",
    "train.micro_batch_tokens=1000 activation_checkpointing=true",
    "tensor=2",
    "pipeline=2",
    "data=2",
    "data=2 zero=2",
    "data=2 zero=3",
    "data=4 zero=3",
    "tensor=2 pipeline=2 data=2",
    f"tensor=2 {LARGE}",
    f"data=2 train.precision=bf16 {SIXTEEN_BITS}",
    f"data=2 zero=2 train.precision=bf16 {SIXTEEN_BITS}",
    f"data=2 zero=3 train.precision=bf16 {SIXTEEN_BITS}",
    WIDE,
    f"pipeline=3 {WIDE}",
    f"tensor=2 data=2 zero=2 {WIDE}",
    f"data=3 zero=3 {WIDE}",
]
NVIDIA_BIG = {1: 82_059, 8: 551_599}  # target tokens a second on A100s in mixed precision; the batch below is assumed


def peak_of_tensors(config: Config, grid: Grid) -> int:
    """Over building the model and one step, on the rank where it is largest: from the allocator's own events."""
    from manyheads.training.trainer import Trainer

    with torch.profiler.profile(profile_memory=True) as profile:
        trainer = Trainer(config, grid)
        trainer.start_afresh()
        for step in islice(trainer.steps(0, 0), 1):
            trainer.update(step)
    with tempfile.TemporaryDirectory() as scratch:
        profile.export_chrome_trace(f"{scratch}/trace.json")
        events = json.loads(Path(scratch, "trace.json").read_text())["traceEvents"]
    return max(
        grid.world.gather(max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"))
    )


def main() -> None:
    print("| Layout | Predicted MiB | Measured MiB | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for case in sys.argv[1:] or CASES:
            overrides = [word if "." in word else f"parallel.{word}" for word in case.split()]
            config = load_config("quickstart", [*SHAPE.split(), *overrides, f"run_dir={scratch}"])
            job = LocalJob()
            layout = prepare_and_choose_layout(config, job)
            predicted = sum(peak_memory(Workload.of(config, None), Candidate.of(config, layout.data)))
            measured = job.on_ranks(partial(peak_of_tensors, config), layout, TRAINING_MODULES)
            name = case.replace(LARGE, "(large options)").replace(WIDE, "(wide)").replace(SIXTEEN_BITS, "")
            sizes = f"{predicted / 2**20:.0f} | {measured / 2**20:.0f}"
            print(f"| {name or 'one process'} | {sizes} | {predicted / measured - 1:+.0%} |", flush=True)

    hardware = Hardware.of("a100-40gb", None, 8)
    for gpus, published in NVIDIA_BIG.items():
        config = load_config("big", [f"train.batch_tokens={10240 * gpus}", "train.micro_batch_tokens=10240"])
        speed = (
            10240
            * gpus
            / step_speed(Workload.of(config, hardware.gpu), Candidate.of(config, gpus), hardware).step_seconds
        )
        print(f"big on {gpus} A100: {speed:,.0f} tokens/s, published {published:,} ({speed / published - 1:+.0%})")
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, *["-m", "manyheads", "plan", "100b", "--gpus", "1024", "--gpu", "h100"]],
        check=True,
        capture_output=True,
    )
    print(f"plan 100b on 1,024 GPUs: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
