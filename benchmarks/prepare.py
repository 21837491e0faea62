"""`prepare` at WMT's size and at a tenth of it, then the loader's speed and a resume deep in that corpus.

python benchmarks/prepare.py FOLDER [PAIRS]

FOLDER has real pairs of news length, as train.en.gz and train.de.gz. Each pair that is made from them is the first
half of one and the second half of another: distinct, and as long as real ones, though not a good translation.
"""

import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from manyheads.backends.generic import GENERIC
from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.data.corpora.text import read_lines
from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import training_steps
from manyheads.data.manifest import Manifest
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch
from manyheads.workflow.stages import prepare_data

STEPS = 400


def write_corpus(real: Path, stem: Path, count: int) -> None:
    sides = [[line.split() for line in read_lines(real / f"train.{lang}.gz")] for lang in ("en", "de")]
    usable = [
        pair
        for pair in zip(*sides, strict=True)
        if min(map(len, pair)) >= 8 and max(map(len, pair)) <= min(70, 1.4 * min(map(len, pair)))
    ]
    heads, tails = (
        {pair[0].casefold(): pair for pair in halves if pair[0].casefold() != pair[1].casefold()}.values()
        for halves in (
            [tuple(" ".join(words[: len(words) // 2]) for words in pair) for pair in usable],
            [tuple(" ".join(words[len(words) // 2 :]) for words in pair) for pair in usable],
        )
    )
    for side, lang in enumerate(("en", "de")):
        firsts, seconds = ([half[side] for half in halves] for halves in (heads, tails))
        with stem.with_suffix(f".{lang}").open("w", encoding="utf-8") as file:
            for number in range(count):
                turn, first = divmod(number, len(firsts))
                file.write(f"{firsts[first]} {seconds[(first + 101 * turn) % len(seconds)]}\n")


def timed_prepare(overrides: list[str]) -> tuple[float, float]:
    """Seconds, and peak GiB."""
    start = time.perf_counter()
    peak = 0
    command = subprocess.Popen([sys.executable, "-m", "manyheads", "prepare", "base", *overrides])
    status = Path(f"/proc/{command.pid}/status")
    while command.poll() is None:
        peak = max([peak, *(int(line.split()[1]) for line in status.read_text().splitlines() if "VmHWM" in line)])
        time.sleep(0.2)
    if command.returncode:
        sys.exit(command.returncode)
    return time.perf_counter() - start, peak / 2**20


def loader_speed(config: Config, ranks: int) -> float:
    """The target tokens a second that one rank gets as tensors, for its own use."""
    size = config.train.batch_tokens
    attention = AttentionBuilder(GENERIC, torch.bfloat16, config.model.max_positions)
    start = time.perf_counter()
    tokens = 0
    for step in islice(
        training_steps(Order(config.data_dir, config.seed, config.resolved_data), 0, size, size, 0, ranks), STEPS
    ):
        tokens += sum(len(Batch.of(micro, attention).labels) for micro in step.micro_batches)
    return tokens / (time.perf_counter() - start)


def resume_seconds(config: Config) -> tuple[float, float]:
    """To check the text and shards as every start does, and then to build a step late in the 20th epoch."""
    start = time.perf_counter()
    position = int(19.9 * prepare_data(config).examples)
    checked = time.perf_counter()
    next(
        training_steps(
            Order(config.data_dir, config.seed, config.resolved_data),
            position,
            config.train.batch_tokens,
            config.train.batch_tokens,
            0,
            1,
        )
    )
    return checked - start, time.perf_counter() - checked


def main(real: Path, pairs: int) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for count in (pairs // 10, pairs):
            stem = Path(scratch, str(count))
            write_corpus(real, stem, count)
            overrides = [f"run_dir={stem}", "data.source_lang=en", "data.target_lang=de"]
            overrides += [f"data.train.0.source={stem}.en", f"data.train.0.target={stem}.de"]
            seconds, peak = timed_prepare(overrides)
            kept = Manifest.of(stem / "data")
            print(f"{count:,} pairs: {seconds:.0f} s, {peak:.2f} GiB")
            print(f"  {kept.examples:,} kept, of {kept.mean_length:.1f} tokens on the longer side")
        for dropout in (0, 0.1):
            config = load_config("base", [*overrides, f"data.subword_dropout={dropout}"])
            alone, shared = (loader_speed(config, ranks) / 1e6 for ranks in (1, 8))
            print(f"Loader, subword dropout {dropout}: {alone:.1f}M tokens/s alone, {shared:.1f}M as one of eight")
        print("Resume: {:.1f} s of checks, and {:.2f} s to the first step".format(*resume_seconds(config)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 4_500_000)
