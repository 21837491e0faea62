"""Named fp32 tensors in safetensors files, written in shards by whoever holds them and read by range.

A shard is a range of a tensor's flattened elements. An index file lists the shards and each file's SHA-256.
"""

import errno
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from manyheads.errors import Damaged
from manyheads.files import Record, check_file, sha256_of_file, sha256_of_json, sync

WEIGHTS = "weights"
OPTIMIZER = "optimizer"
FILE_BYTES = 256 << 20  # a writer holds one file's shards in host memory
QUICK_TO_HASH_BYTES = 2 << 30
_LARGEST_PART = 1 << 29


class TensorShard(NamedTuple):
    """A range of a tensor's flattened elements, in memory."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: np.ndarray  # flat


class Piece(NamedTuple):
    """A shard, or a series of equal ones that follow one another. Ranks cut a tensor so, however many they are."""

    start: int
    stop: int  # of the first
    file: str  # of the first
    shards: int = 1
    stride: int = 0  # from one's writer to the next's

    @property
    def end(self) -> int:
        """The element after the last one of the whole series."""
        return self.start + self.shards * (self.stop - self.start)

    def file_of(self, shard: int) -> str:
        """Return the name of the file that holds the shard with this number in the series."""
        if not shard:
            return self.file
        kind, writer, rest = self.file.split("-")
        return f"{kind}-{int(writer) + shard * self.stride:05d}-{rest}"

    def followed_by(self, other: "Piece") -> "Piece | None":
        """Return this piece and the next as one series, or None if they do not form one."""
        if other.start != self.end or other.stop - other.start != self.stop - self.start:
            return None
        stride = self.stride or int(other.file.split("-")[1]) - int(self.file.split("-")[1])
        joined = Piece(self.start, self.stop, self.file, self.shards + other.shards, stride)
        return joined if other.stride in (0, stride) and joined.file_of(self.shards) == other.file else None


class StoredTensor(BaseModel):
    """A tensor's entry in an index: its shape, and where its elements are."""

    shape: tuple[int, ...]
    pieces: list[Piece] = []


class TensorIndex(Record):
    """The list of a set's tensors, and of its files with the SHA-256 of each."""

    FORMAT = 2  # 1 had no series

    files: dict[str, str] = {}
    tensors: dict[str, StoredTensor] = {}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def seen_from(self, path: str) -> "TensorIndex":
        """Return this index as another folder would have it, from which `path` leads to this one."""
        tensors = {}
        for name, tensor in self.tensors.items():
            pieces = [piece._replace(file=f"{path}/{piece.file}") for piece in tensor.pieces]
            tensors[name] = StoredTensor(shape=tensor.shape, pieces=pieces)
        return TensorIndex(files={f"{path}/{name}": sha256 for name, sha256 in self.files.items()}, tensors=tensors)

    def take_in(self, other: "TensorIndex") -> "TensorIndex":
        """Add another index's files and pieces to this one, in place, and return this one."""
        self.files |= other.files
        for name, tensor in other.tensors.items():
            entry = self.tensors.setdefault(name, tensor)
            if entry is not tensor:
                entry.pieces = _in_series(entry.pieces + tensor.pieces)
        return self


def _in_series(pieces: list[Piece]) -> list[Piece]:
    """Return the pieces in order, with those that form a series joined."""
    series: list[Piece] = []
    for piece in sorted(pieces):
        joined = series[-1].followed_by(piece) if series else None
        if joined:
            series[-1] = joined
        else:
            series.append(piece)
    return series


def write_tensor_shards(
    folder: Path, kind: str, writer: int, shards: Iterable[TensorShard], on_file: Callable[[], object] = lambda: None
) -> TensorIndex:
    """Write one writer's shards, and return their index. `write_index` completes the set.

    `on_file` is called after each file.
    """
    index = TensorIndex()
    pending: list[TensorShard] = []

    def flush() -> None:
        index.take_in(write_tensor_file(folder, kind, writer, len(index.files), pending))
        pending.clear()
        on_file()

    for shard in shards:
        pending.append(shard)
        if sum(held.values.nbytes for held in pending) >= FILE_BYTES:
            flush()
    if pending:
        flush()
    return index


def files_for(shapes: dict[str, tuple[int, ...]]) -> Iterator[list[tuple[str, int, int]]]:
    """Share tensors of these shapes out among files, and yield each file's (name, start, stop) ranges.

    A tensor is cut only if it is too large to hold, as a layer's experts may be.
    """
    pending: list[tuple[str, int, int]] = []
    for name, shape in sorted(shapes.items()):
        size = math.prod(shape)
        for start in range(0, size, _LARGEST_PART):
            stop = min(start + _LARGEST_PART, size)
            pending.append((name, start, stop))
            pending_bytes = 4 * sum(last - first for _, first, last in pending)
            if stop < size or pending_bytes >= FILE_BYTES:
                yield pending
                pending = []
    if pending:
        yield pending


def write_tensor_file(folder: Path, kind: str, writer: int, number: int, shards: list[TensorShard]) -> TensorIndex:
    """Write the shards, at most one of each tensor, as a writer's file of this number. Return its index."""
    path = folder / f"{kind}-{writer:05d}-{number:03d}.safetensors"
    _save(path, shards)
    return TensorIndex(files={path.name: sha256_of_file(path)}, tensors=index_entries(path.name, shards))


def index_entries(file: str, shards: Iterable[TensorShard]) -> dict[str, StoredTensor]:
    """Return an index's entries, by tensor, for shards that are stored in this file."""
    return {
        name: StoredTensor(shape=shape, pieces=[Piece(start, start + len(values), file)])
        for name, shape, start, values in shards
    }


def _save(path: Path, shards: list[TensorShard]) -> None:
    """Write the shards to one file. A whole tensor keeps its shape, so that other programs can read it."""
    arrays = {
        name: values.reshape(shape) if shape and len(values) == math.prod(shape) else values
        for name, shape, _, values in shards
    }
    save_arrays(arrays, path)


def save_arrays(arrays: dict[str, np.ndarray], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with its folder's permissions, and sync it. A failure is an `OSError`."""
    try:
        save_file(arrays, path, metadata)
    except SafetensorError as error:
        number = re.search(r"\(os error (\d+)\)", str(error))  # it gives the system's error only as text
        if not number:
            raise OSError(errno.EIO, str(error), str(path)) from None
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
    sync(path)


def write_index(folder: Path, kind: str, parts: Iterable[TensorIndex]) -> None:
    """Join the writers' indexes, check that they cover each tensor exactly once, and write the result."""
    index = reduce(TensorIndex.take_in, parts, TensorIndex())
    for name, tensor in index.tensors.items():
        starts, ends = zip(*((piece.start, piece.end) for piece in tensor.pieces), strict=True)
        if (*starts, math.prod(tensor.shape)) != (0, *ends):
            raise RuntimeError(f"the shards of {name} do not cover it exactly once: {tensor.pieces}")
    index.write(folder / f"{kind}.json")


class TensorReader:
    """A reader, by range, of one kind of a folder's tensors: the weights, or the optimizer's state."""

    def __init__(self, folder: Path, kind: str) -> None:
        self._folder = folder
        self.index = TensorIndex.read(folder / f"{kind}.json")

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the tensors' content, and not with their place."""
        return sha256_of_json(self.index.files)

    def verify(self, rank: int = 0, ranks: int = 1, on_file: Callable[[], object] = lambda: None) -> None:
        """Raise `Damaged` unless this rank's share of the files have their hashes. Call `on_file` after each."""
        for name, sha256 in sorted(self.index.files.items())[rank::ranks]:
            check_file(self._folder / name, sha256)
            on_file()

    def glance(self) -> None:
        """Check the files as `verify` does, if that is quick. If not, check that each is there at its full length."""
        paths = [self._folder / name for name in self.index.files]
        for path in paths:
            if not path.is_file():
                raise Damaged(f"{path} is missing")
        if sum(path.stat().st_size for path in paths) <= QUICK_TO_HASH_BYTES:
            return self.verify()
        for path in paths:
            try:
                safe_open(path, "numpy")
            except SafetensorError as error:
                raise Damaged(f"{path} is damaged: {error}") from None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a range of a tensor's flattened elements, by default all of them."""
        if name not in self.index.tensors:
            raise Damaged(f"{self._folder} has no tensor {name}")
        tensor = self.index.tensors[name]
        stop = math.prod(tensor.shape) if stop is None else stop
        values = np.empty(stop - start, np.float32)
        for piece in tensor.pieces:
            low = max(piece.start, start)
            end = min(piece.end, stop)
            size = piece.stop - piece.start
            while low < end:
                shard, offset = divmod(low - piece.start, size)
                count = min(size - offset, end - low)
                values[low - start :][:count] = self._read_shard(piece.file_of(shard), name, offset, offset + count)
                low += count
        return values

    def of(self, name: str) -> Callable[[int, int], np.ndarray]:
        """Return a function that reads any range (start, stop) of this tensor."""
        return partial(self.read, name)

    def _read_shard(self, file: str, name: str, start: int, stop: int) -> np.ndarray:
        """Return a range of one stored shard's flattened elements, reading only the rows that hold it."""
        with safe_open(self._folder / file, "numpy") as opened:
            stored = opened.get_slice(name)
            width = math.prod(stored.get_shape()[1:])
            rows = stored[start // width : -(-stop // width)]
            return rows.ravel()[start % width :][: stop - start]
