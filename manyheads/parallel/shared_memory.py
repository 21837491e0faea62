"""Exchanges between a few CPU ranks on one machine, through memory that they share.

gloo sends every byte through a socket, on the cores that the ranks compute with. Here it only tells them when to read.
"""

import mmap
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

_SLOT_BYTES = 4 << 20  # all the slots stay in the cache
_MOST_RANKS = 4  # each reads the slot of every other


class Slots:
    """Each rank writes to its own slot, and reads all. Two sets take turns, so one wait serves each exchange."""

    def __init__(self, memory: mmap.mmap, handle: Any) -> None:
        self._handle, self._rank = handle, dist.get_rank(handle)
        self._sets = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, -1, _SLOT_BYTES))

    @classmethod
    def among(cls, handle: Any) -> Self | None:
        """For all the ranks of a gloo group, or for none. The memory has no name, so a kill leaves nothing behind."""
        ranks = dist.get_world_size(handle)
        if ranks > _MOST_RANKS or not hasattr(os, "memfd_create"):
            return None
        size, memory = 2 * ranks * _SLOT_BYTES, None
        with os.fdopen(os.memfd_create(name := f"manyheads-{os.urandom(8).hex()}"), "r+b") as own:
            own.truncate(size)
            host, path, name = _gather(
                (socket.gethostname(), Path(f"/proc/{os.getpid()}/fd/{own.fileno()}"), name), handle
            )[0]
            with suppress(OSError):  # in another container, that number is another process's or nobody's
                if host == socket.gethostname() and name in path.readlink().name:
                    with path.open("r+b") as first:
                        memory = mmap.mmap(first.fileno(), size)
            is_shared = all(_gather(memory is not None, handle))
        return cls(memory, handle) if memory and is_shared else None

    def sum_(self, tensor: Tensor) -> None:
        """Every rank adds in the same order, and so gets the same bits."""
        for part in tensor.view(-1).split(_SLOT_BYTES // tensor.element_size()):
            first, second, *others = self._exchange(part)
            torch.add(first, second, out=part)
            for other in others:
                part += other

    def fill_(self, shares: Sequence[Tensor]) -> None:
        """Of equal flat tensors, one for each rank, fill the others' with theirs."""
        for parts in zip(*(share.split(_SLOT_BYTES // share.element_size()) for share in shares), strict=True):
            for rank, values in enumerate(self._exchange(parts[self._rank])):
                if rank != self._rank:
                    parts[rank].copy_(values)

    def _exchange(self, values: Tensor) -> Tensor:
        self._sets.reverse()
        slots = self._sets[0].view(values.dtype)[:, : len(values)]
        slots[self._rank].copy_(values)
        dist.barrier(self._handle)
        return slots


def _gather(value: Any, handle: Any) -> list[Any]:
    values = [value] * dist.get_world_size(handle)
    dist.all_gather_object(values, value, group=handle)
    return values
