"""Tensors that any count of ranks has written, and the hashes of their files."""

from functools import reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads import files
from manyheads.checkpoint import tensors
from manyheads.checkpoint.tensors import TensorIndex, TensorReader, TensorShard, index_entries

pytestmark = pytest.mark.quick


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=4), st.randoms())
def test_any_range_is_read_back_however_writers_cut_a_tensor(tmp_path_factory, runs, random):
    folder = tmp_path_factory.mktemp("index")
    bounds = np.cumsum([0, *(size for size, count in runs for _ in range(count))])
    values = np.arange(bounds[-1], dtype=np.float32)
    writers = list(range(0, 3 * len(bounds), 3))
    random.choice([list.sort, list.reverse, random.shuffle])(writers)
    parts = [
        tensors.write_tensor_shards(folder, "weights", writer, [TensorShard("w", values.shape, a, values[a:b])])
        for writer, (a, b) in zip(writers, pairwise(bounds.tolist()), strict=False)
    ]
    random.shuffle(parts)
    tensors.write_index(folder, "weights", parts)
    start, stop = sorted(random.choices(range(len(values) + 1), k=2))
    assert TensorReader(folder, "weights").read("w", start, stop).tolist() == values[start:stop].tolist()


def test_a_tensor_on_1024_ranks_takes_one_entry_for_each_tensor_rank():
    def index_of(rank):
        data, tensor = divmod(rank, 8)
        shard = TensorShard("w", (1024, 10), (tensor * 128 + data) * 10, np.empty(10))
        return TensorIndex(tensors=index_entries(f"weights-{rank:05d}-000.safetensors", [shard]))

    pieces = reduce(TensorIndex.take_in, map(index_of, range(1024))).tensors["w"].pieces
    assert [(piece.shards, piece.stride) for piece in pieces] == [(128, 8)] * 8


def test_a_large_file_is_hashed_once_until_it_changes(monkeypatch):
    monkeypatch.setattr(files, "QUICK_TO_READ_BYTES", 1)
    (path := Path("text")).write_text("one")
    expected = files.sha256_of_file(path)
    digest = files.digest_of_file
    assert files.remembered_digest(path, "sha256") == expected
    files._digest_as_of.cache_clear()  # as in a new process
    monkeypatch.setattr(files, "digest_of_file", None)
    assert files.remembered_digest(path, "sha256") == expected
    monkeypatch.setattr(files, "digest_of_file", digest)
    Path("new").write_text("two")
    Path("new").replace(path)
    assert files.remembered_digest(path, "sha256") == files.sha256_of_file(path) != expected
