"""A seeded shuffle of more pairs than fit in memory, which also brings duplicates together."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from manyheads.data.context import Earlier

_BUCKET_BYTES = 32 << 20
_MOST_BUCKETS = 200  # open at once, so under the lowest usual limit on open files
_HIDE = bytes.maketrans(b"\t\n", b"\xfe\xff")  # as bytes that UTF-8 lacks
_SHOW = bytes.maketrans(b"\xfe\xff", b"\t\n")


class InDocument(NamedTuple):
    """A row's place in its corpus, and any sentences that it is to be trained with."""

    document: int
    row: int
    earlier: Earlier = ()


class Pair(NamedTuple):
    """A row of any task."""

    corpus: int
    source: str
    target: str = ""
    further: tuple[str, ...] = ()  # the cells of its task's `training_columns`; its links; or a rejected text
    place: InDocument | None = None

    @property
    def earlier(self) -> Earlier:
        return self.place.earlier if self.place else ()

    @property
    def row(self) -> tuple[str, str]:
        return self.source, self.target


class ShuffledPairs:
    """A shuffle on disk, which sorts pairs by a keyed hash of their text, one bucket file at a time.

    The order depends on the seed and the pairs, and not on their order in the files or on the count of buckets. With
    `find_duplicates` off, a pair's number is hashed too, so that its copies scatter.
    """

    def __init__(
        self, prefixes: Sequence[str], find_duplicates: bool, seed: int, folder: Path, rough_bytes: int, texts: int = 2
    ) -> None:
        """The first `texts` cells of a pair tell it from another, and any numbers after them do not."""
        self._texts = texts
        self._prefixes = prefixes
        self._find_duplicates = find_duplicates
        self._seed = seed
        self._folder = folder
        self._buckets = min(rough_bytes // _BUCKET_BYTES + 1, _MOST_BUCKETS)

    def add(self, pairs: Iterable[Pair], writer: int = 0) -> Counter[int]:
        """Write pairs to the bucket files, and return their count by corpus, duplicates included.

        Each writer calls this once.
        """
        sizes = Counter[int]()
        seed = self._seed
        count = self._buckets
        with ExitStack() as stack:
            files = [stack.enter_context((self._folder / f"bucket-{n}-{writer}").open("wb")) for n in range(count)]
            for number, (corpus, source, target, further, place) in enumerate(pairs):
                cells = [cell.encode().translate(_HIDE) for cell in (source, target, *further)]
                nearest = place.earlier[0] if place and place.earlier else ()  # after another, it is no duplicate
                text = b"\t".join([*cells[: self._texts], *map(str.encode, nearest)])
                salt = f"{seed}\t{'' if self._find_duplicates else number}\t{self._prefixes[corpus]}\t".encode()
                key = hashlib.blake2b(salt + text + b"\n", digest_size=12).hexdigest()
                bucket = int(key[:8], 16) * count >> 32
                cells.append(json.dumps(place, ensure_ascii=False).encode() if place else b"")
                files[bucket].write(f"{key}\t{corpus:06d}\t".encode() + b"\t".join(cells) + b"\n")
                sizes[corpus] += 1
        return sizes

    def __iter__(self) -> Iterator[tuple[Pair, bool]]:
        """Yield each pair in shuffled order, and whether it has come before.

        Of duplicates, the first is that of the first corpus.
        """
        last_key = None
        for number in range(self._buckets):
            parts = (path.read_bytes().split(b"\n")[:-1] for path in self._folder.glob(f"bucket-{number}-*"))
            for line in sorted(chain.from_iterable(parts)):
                key, corpus, *cells, place = line.split(b"\t")
                source, target, *further = [cell.translate(_SHOW).decode() for cell in cells]
                yield Pair(int(corpus), source, target, tuple(further), _place_in(place)), key == last_key
                last_key = key


def _place_in(cell: bytes) -> InDocument | None:
    """Return the place that a line of a bucket ends in, if it has one."""
    if not cell:
        return None
    document, row, earlier = json.loads(cell)
    return InDocument(document, row, tuple(map(tuple, earlier)))
