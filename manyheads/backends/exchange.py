"""How tensors pass between the ranks of a group. Peers are named by their global ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]  # for an exchange that has begun. On a GPU it holds up the stream, and not the host


def done() -> None:
    """The `Wait` of an exchange that is over already."""


def _wait_for(work: Any) -> Wait:
    return done if work is None else work.wait


def _may_defer() -> bool:
    """The compiler places the waits itself."""
    return not torch.compiler.is_compiling()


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

    def begin_send(self, tensor: Tensor, peer: int) -> Wait:
        return _wait_for(dist.isend(tensor, peer, group=self.handle))

    def begin_receive_(self, tensor: Tensor, peer: int) -> Wait:
        return _wait_for(dist.irecv(tensor, peer, group=self.handle))

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        return _wait_for(dist.reduce_scatter_tensor(self.shard(flat), flat, group=self.handle, async_op=_may_defer()))

    def all_gather_(self, flat: Tensor) -> Wait:
        return _wait_for(dist.all_gather_into_tensor(flat, self.shard(flat), group=self.handle, async_op=_may_defer()))

    def all_gather_together_(self, flats: list[Tensor]) -> Wait:
        waits = [self.all_gather_(flat) for flat in flats]
        return lambda: [wait() for wait in waits]

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Each member is sent its count of the rows, in turn."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows, received, sent, group=self.handle)
        return result

    def shard(self, flat: Tensor) -> Tensor:
        return flat.view(self.size, -1)[self.rank]
