"""The files of snapshots, in a node's own folder: a rank's whole state as one flat array, for each of two slots.

A slot's note is removed before its values are written again, and is written last. So a note vouches for its values.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from manyheads.checkpoint.model_folder import ModelCard
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.tensors import TensorShard
from manyheads.errors import Damaged
from manyheads.files import Record

SLOTS = 2  # so that one is whole while the other is written


class Entry(NamedTuple):
    """One range of a tensor in a rank's flat array. The entries lie there end to end."""

    kind: str  # of the checkpoint's files
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int  # in the whole tensor
    size: int


class Contents(Record):
    """What a rank's flat array holds, which is the same throughout a launch."""

    entries: list[Entry]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


class RunState(BaseModel, ser_json_inf_nan="constants"):
    """All that a snapshot has besides tensors. The first rank's note holds it."""

    progress: Progress
    card: ModelCard
    after_checkpoint: int  # the step of the run's newest checkpoint when it was taken
    settings: str  # a fingerprint of those that its steps were trained with


class Note(Record):
    """Which step of which launch a slot's values are of."""

    launch: str
    step: int
    ranks: int
    crc32: int
    run_state: RunState | None = None


@dataclass(frozen=True)
class SnapshotFile:
    """One slot for one rank's state. It lies on that rank's node, and again on another."""

    folder: Path
    rank: int
    slot: int

    @property
    def contents_file(self) -> Path:
        return self.folder / f"{self.rank}.json"

    @property
    def note_file(self) -> Path:
        return self.folder / f"{self.rank}-{self.slot}.note"

    @property
    def _values_file(self) -> Path:
        return self.folder / f"{self.rank}-{self.slot}.values"

    def create(self, size: int) -> np.ndarray:
        """Make room for this many values, and return them as an array that writes to the file.

        The room is taken at once, since a write to a mapped file on a full disk would kill the process.
        """
        with self._values_file.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, 4 * size + 4)  # an empty file cannot be mapped
        return np.memmap(self._values_file, np.float32, "r+")[:-1]

    def exists(self) -> bool:
        """Return whether its files are still there. A write to a mapped file that was removed raises no error."""
        return self._values_file.exists() and self.contents_file.exists()

    def whole_note(self) -> Note | None:
        """Return the slot's note, if the values are there just as it says."""
        with suppress(Damaged, OSError, ValueError):
            note = Note.read(self.note_file)
            values = self._values()
            if len(values) == Contents.read(self.contents_file).size and checksum(values) == note.crc32:
                return note
        return None

    def shards(self, kind: str) -> Iterator[TensorShard]:
        """Yield the slot's ranges of one kind, as a checkpoint stores them."""
        values = self._values()
        done = 0
        for entry in Contents.read(self.contents_file).entries:
            if entry.kind == kind:
                yield TensorShard(entry.name, entry.shape, entry.start, np.array(values[done : done + entry.size]))
            done += entry.size

    def _values(self) -> np.ndarray:
        return np.memmap(self._values_file, np.float32, "r")[:-1]


def checksum(values: np.ndarray) -> int:
    """Return the CRC-32 of some values. It lets other threads run meanwhile."""
    return zlib.crc32(values.data)


def files_in(folder: Path) -> list[SnapshotFile]:
    """Return the slots that have a note in a node's folder."""
    return [SnapshotFile(folder, *map(int, path.stem.split("-"))) for path in sorted(folder.glob("[0-9]*-[0-9].note"))]
