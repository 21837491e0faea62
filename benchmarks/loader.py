"""One rank's time to build its share of a step, among 8, 64 and 1,024 ranks, beside the planned step time.

python benchmarks/loader.py

The corpus is synthetic: a million pairs of random ids, with lengths like those of news sentences.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.data.examples import Examples, Sentences
from manyheads.data.manifest import MANIFEST_FILE, Manifest
from manyheads.data.order import Order
from manyheads.data.shards import BLOCK_EXAMPLES, write_shards
from manyheads.data.stream import training_steps
from manyheads.launcher.planner.search import fitting_layouts
from manyheads.launcher.planner.workload import Hardware, Workload
from manyheads.model.batch import Batch
from manyheads.model.spans import SpanBuilder

CASES = [("base", 8), ("big", 8), ("750m", 64), ("3b", 64), ("11b", 1024), ("100b", 1024)]
PAIRS, MEAN_LENGTH = 1_000_000, 28


def write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)

    def block() -> Examples:
        lengths = rng.gamma(3, MEAN_LENGTH / 3, BLOCK_EXAMPLES) * rng.normal(1, 0.1, (2, BLOCK_EXAMPLES))
        return Examples(
            *(Sentences(rng.integers(4, 32000, side.sum()), side) for side in lengths.clip(2, 256).astype(int))
        )

    Manifest(
        made_from={},
        vocab_size=32000,
        tokenizer_sha256="",
        examples=PAIRS,
        source_tokens=PAIRS * MEAN_LENGTH,
        target_tokens=PAIRS * MEAN_LENGTH,
        longest=256,
        dropped={},
        kept_apart=[],
        per_epoch=[PAIRS],
        shards=write_shards(((0, block()) for _ in range(PAIRS // BLOCK_EXAMPLES)), folder, 32000),
    ).write(folder / MANIFEST_FILE)


def milliseconds_a_step(config: Config, micro_batch_tokens: int, data_ranks: int) -> float:
    size, spans = config.train.batch_tokens, SpanBuilder(torch.device("cpu"), torch.bfloat16, flash=True)
    steps = max(8_000_000 // size, 10)  # several windows of blocks, so that reading them counts
    start = time.perf_counter()
    for step in islice(training_steps(Order.of(config), 0, size, micro_batch_tokens, 0, data_ranks), steps):
        for micro_batch in step.micro_batches:
            Batch.of(micro_batch, spans)
    return (time.perf_counter() - start) / steps * 1e3


def main() -> None:
    torch.set_num_threads(1)
    hardware = Hardware.of("h100", None, 8)
    print("| Config | Ranks | Planned step, ms | Loader on that layout, ms | Loader if all are data ranks, ms |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(Path(scratch))
        for name, ranks in CASES:
            config = load_config(name, [f"data.dir={scratch}"])
            choice, _, speed = fitting_layouts(Workload.of(config, hardware.gpu), hardware, ranks)[0]
            planned, widest = (milliseconds_a_step(config, choice.micro_batch_tokens, n) for n in (choice.data, ranks))
            print(f"| {name} | {ranks} | {speed.step_seconds * 1e3:.0f} | {planned:.1f} | {widest:.1f} |")


if __name__ == "__main__":
    main()
