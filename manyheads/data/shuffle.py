"""A seeded shuffle of more pairs than fit in memory."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from manyheads.data.corpus import Pair
from manyheads.data.text import single_spaced

_BUCKET_BYTES = 32 << 20
_MOST_BUCKETS = 200  # open at once, so under the lowest usual limit on open files


class ShuffledPairs:
    """Gives each pair a random key and sorts by it, one bucket file at a time.

    The order depends on the seed and the pairs, and not on the count of buckets.
    """

    def __init__(self, pairs: Iterable[Pair], folder: Path, seed: int, rough_bytes: int) -> None:
        count = min(rough_bytes // _BUCKET_BYTES + 1, _MOST_BUCKETS)
        self._buckets = [folder / f"bucket-{number}" for number in range(count)]
        self._pairs = 0
        rng = random.Random(seed)
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in self._buckets]
            for source, target in pairs:
                key = rng.getrandbits(64)
                files[key * count >> 64].write(
                    f"{key:016x}\t{single_spaced(source)}\t{single_spaced(target)}\n".encode()
                )
                self._pairs += 1

    def __len__(self) -> int:
        return self._pairs

    def __iter__(self) -> Iterator[Pair]:
        for path in self._buckets:
            with path.open("rb") as file:
                for line in sorted(file):
                    _, source, target = line[:-1].decode().split("\t")
                    yield source, target
