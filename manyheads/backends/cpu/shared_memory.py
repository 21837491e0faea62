"""Exchanges between a few CPU ranks on one machine, through memory that they share.

gloo sends every byte through a socket, on the cores that the ranks compute with. Here it only tells them when to read.
"""

import mmap
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from manyheads.backends.exchange import Exchange, Wait, done

_SLOT_BYTES = 4 << 20  # all the slots stay in the cache
_MOST_RANKS = 4  # each reads the slot of every other


class SharedMemory(Exchange):
    """Sums and gathers through shared memory, in which each rank writes to its own slot and reads all.

    Two sets of slots alternate, so one wait serves each exchange.
    """

    def __init__(self, handle: dist.ProcessGroup, memory: mmap.mmap) -> None:
        super().__init__(handle)
        self._sets = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, -1, _SLOT_BYTES))

    @classmethod
    def among(cls, handle: dist.ProcessGroup) -> Self | None:
        """Return an exchange through shared memory for all the ranks of a gloo group, or None for all of them.

        Every member must call this. The memory has no name, so a kill leaves nothing behind.
        """
        ranks = dist.get_world_size(handle)
        if ranks > _MOST_RANKS or dist.get_backend(handle) != "gloo" or not hasattr(os, "memfd_create"):
            return None
        size = 2 * ranks * _SLOT_BYTES
        memory = None
        name = f"manyheads-{os.urandom(8).hex()}"
        with os.fdopen(os.memfd_create(name), "r+b") as own_file:
            own_file.truncate(size)
            own_path = Path(f"/proc/{os.getpid()}/fd/{own_file.fileno()}")
            # Every rank maps the first rank's memory.
            first_host, first_path, first_name = _gather((socket.gethostname(), own_path, name), handle)[0]
            with suppress(OSError):  # in another container, that number is another process's or nobody's
                if first_host == socket.gethostname() and first_name in first_path.readlink().name:
                    with first_path.open("r+b") as first_file:
                        memory = mmap.mmap(first_file.fileno(), size)
            is_shared = all(_gather(memory is not None, handle))
        return cls(handle, memory) if memory and is_shared else None

    def sum_(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the ranks. Each adds in the same order, and so gets the same bits."""
        for part in tensor.view(-1).split(_SLOT_BYTES // tensor.element_size()):
            slots = self._slots(part.dtype, len(part))
            slots[self.rank].copy_(part)
            dist.barrier(self.handle)
            torch.add(slots[0], slots[1], out=part)
            for other in slots[2:]:
                part += other

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        """Return a wait that does the whole reduction when it is called, since no other core could do it meanwhile.

        Then a step's buckets are all reduced at its end, and ranks do not wait for one another in the backward pass.
        """
        return partial(self._reduce_scatter_now, flat)

    def _reduce_scatter_now(self, flat: Tensor) -> None:
        """Add the other ranks' values to this rank's shard of `flat`, a slot's worth at a time."""
        for shards in flat.view(self.size, -1).split(_SLOT_BYTES // flat.element_size() // self.size, dim=1):
            slots = self._slots(flat.dtype, shards.numel()).unflatten(1, shards.shape)  # [sender, receiver, values]
            for other in self._others:
                slots[self.rank, other].copy_(shards[other])
            dist.barrier(self.handle)
            for other in self._others:
                shards[self.rank].add_(slots[other, self.rank])

    def all_gather_(self, flat: Tensor) -> Wait:
        for shards in flat.view(self.size, -1).split(_SLOT_BYTES // flat.element_size(), dim=1):
            slots = self._slots(flat.dtype, shards.shape[1])
            slots[self.rank].copy_(shards[self.rank])
            dist.barrier(self.handle)
            for other in self._others:
                shards[other].copy_(slots[other])
        return done

    @property
    def _others(self) -> list[int]:
        """The places in the group of all the ranks but this one."""
        return [rank for rank in range(self.size) if rank != self.rank]

    def _slots(self, dtype: torch.dtype, length: int) -> Tensor:
        """Switch to the other set of slots, and return it as [ranks, length] of this type."""
        self._sets.reverse()
        return self._sets[0].view(dtype)[:, :length]


def _gather(value: Any, handle: dist.ProcessGroup) -> list[Any]:
    """Return the Python value of every rank of a process group, in order."""
    values = [value] * dist.get_world_size(handle)
    dist.all_gather_object(values, value, group=handle)
    return values
