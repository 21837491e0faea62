"""How tensors pass between the ranks of a group. Peers are named by their global ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]  # for an exchange that has begun. On a GPU it holds up the stream, and not the host


def done() -> None:
    """Do nothing. This is the `Wait` of an exchange that is over already."""


def _wait_for(work: dist.Work | None) -> Wait:
    """Return the `Wait` for what a call of torch.distributed returned, which is None if it is over."""
    return done if work is None else work.wait


def _may_defer() -> bool:
    """Return whether an exchange may be waited for later. Not while compiling: the compiler places the waits itself."""
    return not torch.compiler.is_compiling()


class Exchange:
    """The exchanges within one process group, by torch.distributed's own collectives."""

    def __init__(self, handle: dist.ProcessGroup) -> None:
        self.handle = handle
        self.rank = dist.get_rank(handle)
        self.size = dist.get_world_size(handle)

    def sum_(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the members."""
        dist.all_reduce(tensor, group=self.handle)

    def max_(self, tensor: Tensor) -> None:
        """Replace the tensor with its element-wise maximum over the members."""
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        """Replace the tensor with that of the global rank `source`."""
        dist.broadcast(tensor, source, group=self.handle)

    def send(self, tensor: Tensor, peer: int) -> None:
        """Send a tensor to a peer, and wait for that."""
        dist.send(tensor, peer, group=self.handle)

    def receive_(self, tensor: Tensor, peer: int) -> None:
        """Fill the tensor with what a peer sends, and wait for that."""
        dist.recv(tensor, peer, group=self.handle)

    def begin_send(self, tensor: Tensor, peer: int) -> Wait:
        """Begin to send a tensor to a peer. Return the wait for it."""
        return _wait_for(dist.isend(tensor, peer, group=self.handle))

    def begin_receive_(self, tensor: Tensor, peer: int) -> Wait:
        """Begin to fill the tensor with what a peer sends. Return the wait for it."""
        return _wait_for(dist.irecv(tensor, peer, group=self.handle))

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        """Begin to sum each member's shard of `flat` on that member, in place. Return the wait for it."""
        return _wait_for(dist.reduce_scatter_tensor(self.shard(flat), flat, group=self.handle, async_op=_may_defer()))

    def all_gather_(self, flat: Tensor) -> Wait:
        """Begin to fill each other member's shard of `flat` from that member. Return the wait for it."""
        return _wait_for(dist.all_gather_into_tensor(flat, self.shard(flat), group=self.handle, async_op=_may_defer()))

    def all_gather_together_(self, flats: list[Tensor]) -> Wait:
        """Begin an `all_gather_` of several tensors of one type. Return the wait for them all."""
        waits = [self.all_gather_(flat) for flat in flats]

        def wait_for_all() -> None:
            for wait in waits:
                wait()

        return wait_for_all

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each member its count in `sent` of the rows, in order, and return the rows that arrive.

        `received` has the count that comes from each member.
        """
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows, received, sent, group=self.handle)
        return result

    def shard(self, flat: Tensor) -> Tensor:
        """Return a view of this rank's part of a flat tensor, which has an equal part for each member."""
        return flat.view(self.size, -1)[self.rank]
