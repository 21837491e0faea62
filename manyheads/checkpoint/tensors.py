"""Named fp32 tensors in safetensors files, written in shards by whoever holds them and read by range.

A shard is a range of a tensor's flattened elements. An index file lists the shards and each file's SHA-256.
"""

import errno
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from manyheads.errors import Damaged
from manyheads.files import Record, check_file, sha256_of_file, sync

WEIGHTS, OPTIMIZER = "weights", "optimizer"
FILE_BYTES = 256 << 20  # a writer holds one file's shards in host memory
QUICK_TO_HASH_BYTES = 2 << 30


class TensorShard(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    values: np.ndarray  # flat


class StoredTensor(BaseModel):
    shape: tuple[int, ...]
    pieces: list[tuple[int, int, str]] = []  # the start, stop and file of each shard


class TensorIndex(Record):
    files: dict[str, str] = {}
    tensors: dict[str, StoredTensor] = {}


def write_tensor_shards(
    folder: Path, kind: str, writer: int, shards: Iterable[TensorShard], on_file: Callable[[], Any] = lambda: None
) -> TensorIndex:
    """Write one writer's shards. `write_index` completes the set."""
    index = TensorIndex()
    pending: list[TensorShard] = []

    def flush() -> None:
        path = folder / f"{kind}-{writer:05d}-{len(index.files):03d}.safetensors"
        _save(path, pending)
        index.files[path.name] = sha256_of_file(path)
        for name, shape, start, values in pending:
            index.tensors[name] = StoredTensor(shape=shape, pieces=[(start, start + len(values), path.name)])
        pending.clear()
        on_file()

    for shard in shards:
        pending.append(shard)
        if sum(held.values.nbytes for held in pending) >= FILE_BYTES:
            flush()
    if pending:
        flush()
    return index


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
        raise OSError(errno.EIO, str(error), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
    sync(path)


def write_index(folder: Path, kind: str, parts: Iterable[TensorIndex]) -> None:
    index = TensorIndex()
    for part in parts:
        index.files |= part.files
        for name, tensor in part.tensors.items():
            index.tensors.setdefault(name, StoredTensor(shape=tensor.shape)).pieces += tensor.pieces
    for name, tensor in index.tensors.items():
        tensor.pieces.sort()
        starts, stops, _ = zip(*tensor.pieces, strict=True)
        if (*starts, math.prod(tensor.shape)) != (0, *stops):
            raise RuntimeError(f"the shards of {name} do not cover it exactly once: {tensor.pieces}")
    index.write(folder / f"{kind}.json")


class TensorReader:
    def __init__(self, folder: Path, kind: str) -> None:
        self._folder = folder
        self.index = TensorIndex.read(folder / f"{kind}.json")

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
        for first, last, file in tensor.pieces:
            low, high = max(first, start), min(last, stop)
            if low < high:
                values[low - start : high - start] = self._read_shard(file, name, low - first, high - first)
        return values

    def _read_shard(self, file: str, name: str, start: int, stop: int) -> np.ndarray:
        with safe_open(self._folder / file, "numpy") as opened:
            stored = opened.get_slice(name)
            row = math.prod(stored.get_shape()[1:])
            return stored[start // row : -(-stop // row)].ravel()[start % row :][: stop - start]
