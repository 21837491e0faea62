"""What a rank sets up and checks before step 1, on real ranks that act as several nodes or as a GPU."""

import os
import socket
from functools import partial

import pytest
import torch
from torch.distributed import distributed_c10d

from manyheads.backends.cuda import CudaBackend
from manyheads.backends.generic import Backend
from manyheads.errors import Failure
from manyheads.ranks import preflight, rank
from manyheads.ranks.layout import Layout
from manyheads.ranks.local_ranks import start_local_ranks


def check_as_nodes_of_two(run_dir, slow_rank, grid):
    """Return how many process groups the check leaves behind on each rank. Any link to `slow_rank` is slow."""
    node, local_rank = divmod(grid.world.rank, 2)
    socket.gethostname = lambda: f"node{node}"
    os.environ.update(LOCAL_RANK=str(local_rank), MANYHEADS_MIN_BANDWIDTH="5")
    preflight._PROBE_BYTES["gloo"] = 64
    measure = preflight._bandwidth

    def bandwidth(group, backend):
        measure(group, backend)
        return 1 if slow_rank in group.members else 10

    preflight._bandwidth = bandwidth
    before = len(distributed_c10d._world.pg_map)
    preflight.check_nodes(grid, run_dir)
    return grid.world.gather(len(distributed_c10d._world.pg_map) - before)


def test_the_node_check_names_a_slow_rank_that_is_not_its_nodes_first_and_no_other(tmp_path):
    with pytest.raises(Failure, match=r"5 GB/s: node node1 \(local rank 1, 1 GB/s\)$"):
        start_local_ranks(partial(check_as_nodes_of_two, tmp_path, 3), Layout(data=6), 60)


def test_the_node_check_leaves_no_communicator_behind(tmp_path):
    assert start_local_ranks(partial(check_as_nodes_of_two, tmp_path, None), Layout(data=4), 60) == [0] * 4


@pytest.mark.parametrize("nodes", [2, 3, 4, 7])
def test_each_node_meets_both_neighbours_and_only_one_at_a_time(nodes):
    rounds = preflight._rounds_of_pairs(list(range(nodes)))
    met = sorted(tuple(pair) for pairs in rounds for pair in pairs)
    assert met == sorted({tuple(sorted((node, (node + 1) % nodes))) for node in range(nodes)})
    for pairs in rounds:
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)


@pytest.mark.parametrize(
    ("device", "variable", "expected"),
    [
        ("cuda", None, ["expandable_segments:True"]),
        ("cuda", "PYTORCH_CUDA_ALLOC_CONF", []),
        ("cuda", "PYTORCH_ALLOC_CONF", []),
        ("cpu", None, []),
    ],
)
def test_a_gpu_rank_has_expandable_segments_unless_the_user_configured_the_allocator(
    monkeypatch, device, variable, expected
):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "max_split_size_mb:512")
    accepted = []
    configure = torch._C._accelerator_setAllocatorSettings

    def noting(settings):
        configure(settings)
        accepted.append(settings)

    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", noting)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    backend = (CudaBackend if device == "cuda" else Backend)(torch.device(device))
    backend.collectives = "gloo"
    monkeypatch.setattr(rank, "choose_backend", lambda local_rank: backend)
    assert start_local_ranks(lambda _: accepted, Layout(), 60) == expected
