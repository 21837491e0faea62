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
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from manyheads.errors import Damaged
from manyheads.files import Record, check_file, sha256_of_file, sha256_of_json, sync

WEIGHTS, OPTIMIZER = "weights", "optimizer"
FILE_BYTES = 256 << 20  # a writer holds one file's shards in host memory
QUICK_TO_HASH_BYTES = 2 << 30
_LARGEST_PART = 1 << 29


class TensorShard(NamedTuple):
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
        return self.start + self.shards * (self.stop - self.start)

    def file_of(self, shard: int) -> str:
        if not shard:
            return self.file
        kind, writer, rest = self.file.split("-")
        return f"{kind}-{int(writer) + shard * self.stride:05d}-{rest}"

    def followed_by(self, other: "Piece") -> "Piece | None":
        """The two as one series, if they are one."""
        if other.start != self.end or other.stop - other.start != self.stop - self.start:
            return None
        stride = self.stride or int(other.file.split("-")[1]) - int(self.file.split("-")[1])
        joined = Piece(self.start, self.stop, self.file, self.shards + other.shards, stride)
        return joined if other.stride in (0, stride) and joined.file_of(self.shards) == other.file else None


class StoredTensor(BaseModel):
    shape: tuple[int, ...]
    pieces: list[Piece] = []


class TensorIndex(Record):
    FORMAT = 2  # 1 had no series

    files: dict[str, str] = {}
    tensors: dict[str, StoredTensor] = {}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def seen_from(self, path: str) -> "TensorIndex":
        """As an index in another folder has it, from which `path` leads to this one."""
        tensors = {
            name: StoredTensor(shape=each.shape, pieces=[p._replace(file=f"{path}/{p.file}") for p in each.pieces])
            for name, each in self.tensors.items()
        }
        return TensorIndex(files={f"{path}/{name}": sha256 for name, sha256 in self.files.items()}, tensors=tensors)

    def take_in(self, other: "TensorIndex") -> "TensorIndex":
        self.files |= other.files
        for name, tensor in other.tensors.items():
            own = self.tensors.setdefault(name, tensor)
            if own is not tensor:
                own.pieces = _in_series(own.pieces + tensor.pieces)
        return self


def _in_series(pieces: list[Piece]) -> list[Piece]:
    series: list[Piece] = []
    for piece in sorted(pieces):
        if series and (joined := series[-1].followed_by(piece)):
            series[-1] = joined
        else:
            series.append(piece)
    return series


def write_tensor_shards(
    folder: Path, kind: str, writer: int, shards: Iterable[TensorShard], on_file: Callable[[], Any] = lambda: None
) -> TensorIndex:
    """Write one writer's shards. `write_index` completes the set."""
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
    """Ranges of whole tensors, by file. One is cut only if it is too large to hold, as a layer's experts may be."""
    pending: list[tuple[str, int, int]] = []
    for name, shape in sorted(shapes.items()):
        size = math.prod(shape)
        for start in range(0, size, _LARGEST_PART):
            pending.append((name, start, min(start + _LARGEST_PART, size)))
            if pending[-1][2] < size or 4 * sum(stop - start for _, start, stop in pending) >= FILE_BYTES:
                yield pending
                pending = []
    if pending:
        yield pending


def write_tensor_file(folder: Path, kind: str, writer: int, number: int, shards: list[TensorShard]) -> TensorIndex:
    """With at most one shard of each tensor."""
    _save(path := folder / f"{kind}-{writer:05d}-{number:03d}.safetensors", shards)
    return TensorIndex(files={path.name: sha256_of_file(path)}, tensors=index_entries(path.name, shards))


def index_entries(file: str, shards: Iterable[TensorShard]) -> dict[str, StoredTensor]:
    return {
        name: StoredTensor(shape=shape, pieces=[Piece(start, start + len(values), file)])
        for name, shape, start, values in shards
    }


def _save(path: Path, shards: list[TensorShard]) -> None:
    # A whole tensor keeps its shape, so that other programs can read it.
    arrays = {
        name: values.reshape(shape) if shape and len(values) == math.prod(shape) else values
        for name, shape, _, values in shards
    }
    save_arrays(arrays, path)


def save_arrays(arrays: dict[str, np.ndarray], path: Path, metadata: dict[str, str] | None = None) -> None:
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
    index = reduce(TensorIndex.take_in, parts, TensorIndex())
    for name, tensor in index.tensors.items():
        starts, ends = zip(*((piece.start, piece.end) for piece in tensor.pieces), strict=True)
        if (*starts, math.prod(tensor.shape)) != (0, *ends):
            raise RuntimeError(f"the shards of {name} do not cover it exactly once: {tensor.pieces}")
    index.write(folder / f"{kind}.json")


class TensorReader:
    def __init__(self, folder: Path, kind: str) -> None:
        self._folder = folder
        self.index = TensorIndex.read(folder / f"{kind}.json")

    @property
    def fingerprint(self) -> str:
        """It changes with the tensors' content, and not with their place."""
        return sha256_of_json(self.index.files)

    def verify(self, rank: int = 0, ranks: int = 1, on_file: Callable[[], Any] = lambda: None) -> None:
        """Check this rank's share of the files."""
        for name, sha256 in sorted(self.index.files.items())[rank::ranks]:
            check_file(self._folder / name, sha256)
            on_file()

    def glance(self) -> None:
        """As `verify` if that is quick. Of more bytes, check only that each file is there at its full length."""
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
        """A range of a tensor's flattened elements."""
        if name not in self.index.tensors:
            raise Damaged(f"{self._folder} has no tensor {name}")
        tensor = self.index.tensors[name]
        stop = math.prod(tensor.shape) if stop is None else stop
        values = np.empty(stop - start, np.float32)
        for piece in tensor.pieces:
            low, end, size = max(piece.start, start), min(piece.end, stop), piece.stop - piece.start
            while low < end:
                shard, offset = divmod(low - piece.start, size)
                count = min(size - offset, end - low)
                values[low - start :][:count] = self._read_shard(piece.file_of(shard), name, offset, offset + count)
                low += count
        return values

    def of(self, name: str) -> Callable[[int, int], np.ndarray]:
        return partial(self.read, name)

    def _read_shard(self, file: str, name: str, start: int, stop: int) -> np.ndarray:
        with safe_open(self._folder / file, "numpy") as opened:
            stored = opened.get_slice(name)
            row = math.prod(stored.get_shape()[1:])
            return stored[start // row : -(-stop // row)].ravel()[start % row :][: stop - start]
