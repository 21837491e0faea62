"""What must hold for any count of ranks, tried without starting them."""

from collections import deque
from functools import reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import tar

from manyheads import files
from manyheads.backends.gpus import GPUS
from manyheads.checkpoint import tensors
from manyheads.checkpoint.tensors import TensorIndex, TensorReader, TensorShard, index_entries
from manyheads.config.loading import load_config
from manyheads.data.corpora import inputs
from manyheads.errors import UserError
from manyheads.model.description import describe
from manyheads.parallel.interleaving import Pass, timetable, warm_up_passes
from manyheads.planner.workload import Workload
from manyheads.ranks.layout import decoding_bytes, decoding_layout


@given(st.integers(2, 5), st.integers(2, 4), st.integers(1, 12))
def test_an_interleaved_schedule_makes_every_pass_even_if_each_send_waits_for_its_receiver(
    ranks, virtual_stages, batches
):
    queues = [deque(timetable(rank, ranks, virtual_stages, batches)) for rank in range(ranks)]
    made, has_input = [], {Pass(False, batch, 0) for batch in range(batches)}
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            action, this = queue[0] if queue else (None, None)
            if action == "run":
                assert this in has_input and this.stage % ranks == rank
                made.append(queue.popleft()[1])
                if this.stage == ranks * virtual_stages - 1 and not this.is_backward:
                    has_input.add(this._replace(is_backward=True))
                held = sum(-1 if each.is_backward else 1 for each in made if each.stage % ranks == rank)
                assert held <= warm_up_passes(rank, ranks, virtual_stages) + 1
            elif action == "send" and (receiver := queues[this.stage % ranks])[0] == ("receive", this):
                assert this._replace(stage=this.stage + (1 if this.is_backward else -1)) in made
                queue.popleft()
                has_input.add(receiver.popleft()[1])
        assert sum(map(len, queues)) < left, "every rank waits for another"
    assert len(set(made)) == len(made) == 2 * ranks * virtual_stages * batches


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=4), st.randoms())
def test_any_range_is_read_back_however_writers_cut_a_tensor(tmp_path_factory, runs, random):
    folder = tmp_path_factory.mktemp("index")
    bounds = np.cumsum([0, *(size for size, count in runs for _ in range(count))])
    values, writers = np.arange(bounds[-1], dtype=np.float32), list(range(0, 3 * len(bounds), 3))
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
    expected, digest = files.sha256_of_file(path), files.digest_of_file
    assert files.remembered_digest(path, "sha256") == expected
    files._digest_as_of.cache_clear()  # as in a new process
    monkeypatch.setattr(files, "digest_of_file", None)
    assert files.remembered_digest(path, "sha256") == expected
    monkeypatch.setattr(files, "digest_of_file", digest)
    Path("new").write_text("two")
    Path("new").replace(path)
    assert files.remembered_digest(path, "sha256") == files.sha256_of_file(path) != expected


@pytest.mark.parametrize("members", [10, 100])
def test_a_glob_reads_a_tar_twice_however_many_members_it_matches(monkeypatch, members):
    contents = {f"part-{number:03d}.en": f"line {number}\n".encode() for number in reversed(range(members))}
    Path("text.tar").write_bytes(tar(contents | {"other.de": b"no"}))
    passes, tar_files = [], inputs._tar_files
    monkeypatch.setattr(inputs, "_tar_files", lambda stream: passes.append(1) or tar_files(stream))
    found = {}
    for file in inputs.find_inputs(Path("text.tar/*.en").absolute()):
        with file.open() as stream:
            found[file.member] = stream.read()
    assert (found, len(passes)) == (contents, 2)


@pytest.mark.parametrize(
    ("name", "ranks", "virtual_stages"), [("base", 2, 3), ("big", 2, 2), ("11b", 4, 3), ("moe-1t", 8, 2)]
)
def test_interleaved_stages_give_each_rank_as_much_work(name, ranks, virtual_stages):
    model = describe(load_config(name).model, 8000)
    costs, stages = model.flops(1, 1), model.stages(ranks, virtual_stages)
    loads = [sum(costs[layer] for stage in stages[rank::ranks] for layer in stage) for rank in range(ranks)]
    assert all(stages) and max(loads) < 1.07 * np.mean(loads)


def test_decoding_divides_a_layer_of_experts_that_training_divided_between_data_ranks():
    config = load_config("moe-1t", ["parallel.expert=64"])
    layout = decoding_layout(config, 64)
    assert layout.tensor > 1 and decoding_bytes(config, layout) < 36 << 30  # one whole layer is 60 GiB
    assert decoding_layout(load_config("11b", ["parallel.tensor=2"]), 16) == (2, 2, 4)


def test_fp8_is_refused_for_a_gpu_that_lacks_it():
    with pytest.raises(UserError, match="has no fp8"):
        Workload.of(load_config("base", ["train.fp8=true"]), GPUS["a100"])
