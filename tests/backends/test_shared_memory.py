"""Exchanges through shared memory, against gloo's."""

from dataclasses import replace

import torch

from manyheads.backends.cpu.shared_memory import SharedMemory
from manyheads.backends.exchange import Exchange
from manyheads.ranks import local_ranks
from manyheads.ranks.layout import Layout


def exchanges(grid):
    """By shared memory and by gloo, over more than one slot's worth."""
    values = torch.arange(3 * 1_200_007, dtype=torch.float32) % 1001 * (grid.data.rank + 1)
    results = []
    for group in (grid.data, replace(grid.data, exchange=Exchange(grid.data.exchange.handle))):
        total = group.sum_(values.clone())
        reduced = values.clone()
        gathered = values.clone()
        group.reduce_scatter_(reduced)()
        group.all_gather_(gathered)()
        results.append((total, group.shard(reduced), gathered))
    return grid.world.gather(isinstance(grid.data.exchange, SharedMemory) and all(map(torch.equal, *results)))


def test_ranks_of_one_machine_exchange_through_shared_memory_what_gloo_would():
    assert local_ranks.start_local_ranks(exchanges, Layout(data=3), 60) == [True] * 3
