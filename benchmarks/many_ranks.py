"""One rank's work on data and on checkpoints, among few ranks and among 1,024.

python benchmarks/many_ranks.py [data]
The other ranks are simulated in this process. Messages are pickled and unpickled as they would be, but no network
carries them. The corpus is synthetic: pairs of random ids, with lengths like those of news sentences.
"""

import math
import pickle
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from news_like import write_corpus

from manyheads.backends.generic import GENERIC
from manyheads.checkpoint.tensors import (
    FILE_BYTES,
    OPTIMIZER,
    WEIGHTS,
    TensorIndex,
    TensorReader,
    TensorShard,
    index_entries,
    write_index,
)
from manyheads.config.loading import load_config
from manyheads.data.loader.order import Order
from manyheads.data.loader.reader_rotation import reader_group_size, steps_in_rotation
from manyheads.data.manifest import MANIFEST_FILE, Block, Manifest, Shard, packed
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch
from manyheads.model.description import describe

SHARE, ROUNDS = 4096, 3  # tokens a step on each rank


def timed(work: Callable) -> tuple[object, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


class Anyone(int):
    def __eq__(self, _: object) -> bool:
        return True


@dataclass
class EveryReader:
    """It takes every rank's turn to read."""

    size: int
    rank = Anyone()
    sent: list[bytes] = field(default_factory=list)

    def scatter(self, values: list, source: int) -> object:
        self.sent = list(map(pickle.dumps, values))
        return values[0]


def data_work(folder: Path, ranks: int) -> tuple[float, float]:
    """Milliseconds a step: a rank's mean, and the reader's in its turn."""
    group = EveryReader(reader_group_size(ranks))
    attention = AttentionBuilder(GENERIC, torch.bfloat16, 256)
    steps = steps_in_rotation(Order(folder, 1), 0, ranks * SHARE, 2 * SHARE, 0, ranks, group)
    reading = []
    own = []
    for _ in range(32_000_000 // (ranks * SHARE)):
        reading.append(timed(lambda: next(steps))[1])
        for message in group.sent[:8]:
            own.append(
                timed(lambda m=message: [Batch.of(each, attention) for each in pickle.loads(m).micro_batches])[1]
            )
    return 1e3 * (statistics.mean(reading) / group.size + statistics.mean(own)), 1e3 * statistics.mean(reading)


def index_of(shapes: dict, rank: int, ranks: int) -> dict[str, TensorIndex]:
    """Of what a rank writes under ZeRO 3."""

    def shards(suffixes: list[str]) -> Iterator[TensorShard]:
        for name, shape in shapes.items():
            size = -(-math.prod(shape) // ranks)
            if (length := min(size, math.prod(shape) - rank * size)) > 0:
                values = np.broadcast_to(np.float32(0), length)
                yield from (TensorShard(name + suffix, shape, rank * size, values) for suffix in suffixes)

    indexes = {}
    for kind, suffixes in {WEIGHTS: [""], OPTIMIZER: [".exp_avg", ".exp_avg_sq"]}.items():
        indexes[kind], pending, size = TensorIndex(), [], 0
        for shard in [*shards(suffixes), None]:
            pending = [*pending, shard] if shard else pending
            size = size + (shard.values.nbytes if shard else FILE_BYTES)
            if size >= FILE_BYTES:
                file = f"{kind}-{rank:05d}-{len(indexes[kind].files):03d}.safetensors"
                indexes[kind].take_in(TensorIndex(files={file: "0" * 64}, tensors=index_entries(file, pending)))
                pending = []
                size = 0
    return indexes


def taking_in(own: dict[str, TensorIndex], message: bytes) -> dict[str, TensorIndex]:
    return {kind: own[kind].take_in(index) for kind, index in pickle.loads(message).items()}


def messages_for(shapes: dict, rank: int, size: int, ranks: int) -> Iterator[bytes]:
    """What the first of `size` neighbours is sent by the others, as `Group.merged` has them meet."""
    for distance in (1 << power for power in range(size.bit_length() - 1)):
        sender = index_of(shapes, rank + distance, ranks)
        for message in messages_for(shapes, rank + distance, distance, ranks):
            sender = taking_in(sender, message)
        yield pickle.dumps(sender)


def bookkeeping(folder: Path, ranks: int) -> dict[str, Callable]:
    """Of the first rank, which has most to do in a save."""
    config = load_config("100b")
    shapes = describe(config.resolved_model(), config.data.vocab_size).shapes
    messages = list(messages_for(shapes, 0, ranks, ranks))

    def save() -> None:
        own = index_of(shapes, 0, ranks)
        for message in messages:
            own = taking_in(own, message)
        for kind, index in own.items():
            write_index(folder, kind, [index])

    def resume() -> None:
        for kind in (WEIGHTS, OPTIMIZER) * 2:  # to check the files, and to read them
            reader = TensorReader(folder, kind)
            reader._read_shard = lambda *_: 0
            for name in reader.index.tensors:
                reader.read(name, 0, 1)

    return {"save": save, "resume": resume}


def peak_mebibytes(work: Callable) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def manifest_seconds(folder: Path) -> float:
    """To read that of a billion pairs, and to find the first window's blocks."""
    rng = np.random.default_rng(0)
    small = Manifest.of(folder)

    def shard(number: int) -> Shard:
        sizes = 512 * rng.integers(235, 255, 500)
        blocks = map(Block, sizes.cumsum() - sizes, sizes, rng.integers(1 << 32, size=500), [1000] * 500, [0] * 500)
        return Shard(name=f"train-{number:05d}.tar", size=sizes.sum(), sha256="0" * 64, table=packed(list(blocks)))

    small.model_copy(update={"shards": list(map(shard, range(2000)))}).write(folder / MANIFEST_FILE)
    return timed(lambda: list(islice(Order(folder, 1)._slices(0, 0, 64_000), 64)))[1]


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(folder := Path(scratch), 1_000_000)
        for ranks in (8, 1024):
            mean, reader = np.median([data_work(folder, ranks) for _ in range(ROUNDS)], axis=0)
            print(f"Data, {ranks} ranks: {mean:.2f} ms a step for a rank, and {reader:.1f} ms for the one that reads")
        print(f"The manifest of a billion pairs: {manifest_seconds(folder):.2f} s")
        for ranks in () if sys.argv[1:] == ["data"] else (64, 1024):
            for name, work in bookkeeping(folder, ranks).items():
                seconds = statistics.median(timed(work)[1] for _ in range(ROUNDS))
                print(f"To {name} 100b, {ranks} ranks: {seconds:.2f} s, {peak_mebibytes(work):.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
