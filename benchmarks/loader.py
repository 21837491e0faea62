"""One rank's time to build its share of a step, among 8, 64 and 1,024 ranks, beside the planned step time.

python benchmarks/loader.py

The corpus is synthetic: a million pairs of random ids, with lengths like those of news sentences.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from news_like import write_corpus

from manyheads.backends.generic import GENERIC
from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import training_steps
from manyheads.launcher.planner.search import fitting_layouts
from manyheads.launcher.planner.workload import Hardware, Workload
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch

CASES = [("base", 8), ("big", 8), ("750m", 64), ("3b", 64), ("11b", 1024), ("100b", 1024)]


def milliseconds_a_step(config: Config, micro_batch_tokens: int, data_ranks: int) -> float:
    size, attention = config.train.batch_tokens, AttentionBuilder(GENERIC, torch.bfloat16, config.model.max_positions)
    steps = max(8_000_000 // size, 10)  # several windows of blocks, so that reading them counts
    start = time.perf_counter()
    for step in islice(training_steps(Order.of(config), 0, size, micro_batch_tokens, 0, data_ranks), steps):
        for micro_batch in step.micro_batches:
            Batch.of(micro_batch, attention)
    return (time.perf_counter() - start) / steps * 1e3


def main() -> None:
    torch.set_num_threads(1)
    hardware = Hardware.of("h100", None, 8)
    print("| Config | Ranks | Planned step, ms | Loader on that layout, ms | Loader if all are data ranks, ms |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(Path(scratch), 1_000_000)
        for name, ranks in CASES:
            config = load_config(name, [f"data.dir={scratch}"])
            choice, _, speed = fitting_layouts(Workload.of(config, hardware.gpu), hardware, ranks)[0]
            planned, widest = (milliseconds_a_step(config, choice.micro_batch_tokens, n) for n in (choice.data, ranks))
            print(f"| {name} | {ranks} | {speed.step_seconds * 1e3:.0f} | {planned:.1f} | {widest:.1f} |")


if __name__ == "__main__":
    main()
