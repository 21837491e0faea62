"""How tensors pass between the ranks of a group. Peers are named by their global ranks."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]  # for an exchange that has begun. On a GPU it holds up the stream, and not the host


def done() -> None:
    """The `Wait` of an exchange that is over already."""


class Exchange:
    """By torch.distributed's own collectives."""

    def __init__(self, handle: Any) -> None:
        self.handle, self.rank, self.size = handle, dist.get_rank(handle), dist.get_world_size(handle)

    def sum_(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.handle)

    def max_(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, source, group=self.handle)

    def send(self, tensor: Tensor, peer: int) -> None:
        dist.send(tensor, peer, group=self.handle)

    def receive_(self, tensor: Tensor, peer: int) -> None:
        dist.recv(tensor, peer, group=self.handle)

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        return dist.reduce_scatter_tensor(self.shard(flat), flat, group=self.handle, async_op=True).wait

    def all_gather_(self, flat: Tensor) -> Wait:
        return dist.all_gather_into_tensor(flat, self.shard(flat), group=self.handle, async_op=True).wait

    def shard(self, flat: Tensor) -> Tensor:
        return flat.view(self.size, -1)[self.rank]
