"""A seeded shuffle of more pairs than fit in memory, which also brings duplicates together."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

_BUCKET_BYTES = 32 << 20
_MOST_BUCKETS = 200  # open at once, so under the lowest usual limit on open files
_HIDE, _SHOW = bytes.maketrans(b"\t\n", b"\xfe\xff"), bytes.maketrans(b"\xfe\xff", b"\t\n")  # bytes that UTF-8 lacks


class Pair(NamedTuple):
    """A row of any task. Only its source may hold a tab or a line feed."""

    corpus: int
    source: str
    target: str = ""


class ShuffledPairs:
    """Sorts pairs by a keyed hash of their text, one bucket file at a time.

    The order depends on the seed and the pairs, and not on their order in the files or on the count of buckets.
    With `find_duplicates` off, a pair's number is hashed too, so that its copies scatter.
    """

    def __init__(
        self,
        pairs: Iterable[Pair],
        prefixes: Sequence[str],
        find_duplicates: bool,
        seed: int,
        folder: Path,
        rough_bytes: int,
    ) -> None:
        count = min(rough_bytes // _BUCKET_BYTES + 1, _MOST_BUCKETS)
        self._buckets = [folder / f"bucket-{number}" for number in range(count)]
        self.sizes = [0] * len(prefixes)  # by corpus, duplicates included
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in self._buckets]
            for number, (corpus, source, target) in enumerate(pairs):
                text = source.encode().translate(_HIDE) + f"\t{target}\n".encode()
                salt = f"{seed}\t{'' if find_duplicates else number}\t{prefixes[corpus]}\t".encode()
                key = hashlib.blake2b(salt + text, digest_size=12).hexdigest()
                files[int(key[:8], 16) * count >> 32].write(f"{key}\t{corpus:06d}\t".encode() + text)
                self.sizes[corpus] += 1

    def __iter__(self) -> Iterator[tuple[Pair, bool]]:
        """Each pair, and whether it has come before. Of duplicates, the first is that of the first corpus."""
        last_key = None
        for path in self._buckets:
            with path.open("rb") as file:
                for line in sorted(file):
                    key, corpus, source, target = line[:-1].split(b"\t")
                    yield Pair(int(corpus), source.translate(_SHOW).decode(), target.decode()), key == last_key
                    last_key = key
