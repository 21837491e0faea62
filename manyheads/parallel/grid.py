"""The ranks of a job as a pipeline x data x tensor grid."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from manyheads.backends.exchange import Exchange, Wait, done
from manyheads.backends.generic import GENERIC, Backend
from manyheads.errors import Failure

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """Ranks that work together. The default is a group of one, whose collectives do nothing."""

    members: tuple[int, ...] = (0,)  # global ranks
    rank: int = 0  # this process's place among them
    exchange: Exchange | None = None

    @classmethod
    def among(cls, partition: Iterable[Sequence[int]], backend: Backend, library: str | None = None) -> Self:
        """This rank's group of the given ones. Every rank of the job must call this with the same argument."""
        own = cls((dist.get_rank(),))
        for members in partition:
            handle = dist.new_group(list(members), backend=library) if len(members) > 1 else None
            if handle and dist.get_rank() in members:
                own = cls(tuple(members), list(members).index(dist.get_rank()), backend.exchange(handle))
        return own

    @classmethod
    def of_all(cls) -> Self:
        ranks = tuple(range(dist.get_world_size()))
        return cls(ranks, dist.get_rank(), Exchange(dist.group.WORLD) if len(ranks) > 1 else None)

    @property
    def size(self) -> int:
        return len(self.members)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.exchange:
            self.exchange.sum_(tensor)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        if self.exchange:
            self.exchange.max_(tensor)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.exchange:
            self.exchange.broadcast_(tensor, self.members[source])
        return tensor

    def shard(self, flat: Tensor) -> Tensor:
        """This rank's, of equal parts."""
        return flat.view(self.size, -1)[self.rank]

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        """Begin to sum each member's shard on that member."""
        return self.exchange.reduce_scatter_(flat) if self.exchange else done

    def all_gather_(self, flat: Tensor) -> Wait:
        """Begin to fill the other members' shards with theirs."""
        return self.exchange.all_gather_(flat) if self.exchange else done

    def send_on(self, tensor: Tensor) -> None:
        cast(Exchange, self.exchange).send(tensor.contiguous(), self.members[self.rank + 1])

    def receive_(self, tensor: Tensor) -> Tensor:
        """Fill `tensor` with what the rank before this one sends on."""
        cast(Exchange, self.exchange).receive_(tensor, self.members[self.rank - 1])
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every member's value, on every member."""
        values = [value] * self.size
        if self.exchange:
            dist.all_gather_object(values, value, group=self.exchange.handle)
        return values

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Run `compute` on the first member alone. Every member gets its result, or its failure."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [compute()]
            except Failure as failure:
                outcome = [failure]
        if self.exchange:
            dist.broadcast_object_list(outcome, self.members[0], group=self.exchange.handle)
        if isinstance(outcome[0], Failure):
            raise outcome[0]
        return outcome[0]


def rank_table(tensor: int, pipeline: int, data: int) -> np.ndarray:
    """[stage, data rank, tensor rank]. A tensor group's ranks are neighbours, so they share a node."""
    return np.arange(pipeline * data * tensor).reshape(pipeline, data, tensor)


@dataclass(frozen=True)
class Grid:
    """This rank's groups. The default is one process on the CPU, and needs no `torch.distributed`."""

    backend: Backend = GENERIC
    world: Group = Group()
    tensor: Group = Group()
    pipeline: Group = Group()
    data: Group = Group()

    @classmethod
    def form(cls, backend: Backend, tensor: int, pipeline: int) -> Self:
        table = rank_table(tensor, pipeline, dist.get_world_size() // (tensor * pipeline))
        stages, replicas, shards = (
            Group.among(np.moveaxis(table, axis, -1).reshape(-1, table.shape[axis]).tolist(), backend)
            for axis in range(3)
        )
        return cls(backend, Group.of_all(), tensor=shards, pipeline=stages, data=replicas)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def is_main(self) -> bool:
        return self.world.rank == 0
