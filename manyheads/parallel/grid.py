"""The ranks of a job as a pipeline x data x tensor grid."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from manyheads.errors import Failure
from manyheads.parallel.shared_memory import Slots

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """Ranks that work together. The default is a group of one, whose collectives do nothing."""

    members: tuple[int, ...] = (0,)  # global ranks
    rank: int = 0  # this process's place among them
    handle: Any = None
    slots: Slots | None = None

    @classmethod
    def among(cls, partition: Iterable[Sequence[int]], backend: str | None = None) -> Self:
        """This rank's group of the given ones. Every rank of the job must call this with the same argument."""
        own = cls((dist.get_rank(),))
        for members in partition:
            handle = dist.new_group(list(members), backend=backend) if len(members) > 1 else None
            if dist.get_rank() in members:
                own = cls(tuple(members), list(members).index(dist.get_rank()), handle)
        return own

    def with_shared_memory(self) -> Self:
        """If its ranks are CPUs of one machine. Every member must call this."""
        is_gloo = self.size > 1 and dist.get_backend(self.handle) == "gloo"
        return replace(self, slots=Slots.among(self.handle)) if is_gloo else self

    @property
    def size(self) -> int:
        return len(self.members)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.slots and tensor.is_cpu and tensor.is_contiguous() and not torch.compiler.is_compiling():
            self.slots.sum_(tensor)
        elif self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def fill_(self, shares: Sequence[Tensor]) -> None:
        """Of equal flat tensors, one for each member, fill the others' with theirs."""
        if self.slots:
            return self.slots.fill_(shares)
        for owner, share in enumerate(shares):
            self.broadcast_(share, owner)

    def max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, self.members[source], group=self.handle)
        return tensor

    def send_on(self, tensor: Tensor) -> None:
        dist.send(tensor.contiguous(), self.members[self.rank + 1], group=self.handle)

    def receive_(self, tensor: Tensor) -> Tensor:
        """Fill `tensor` with what the rank before this one sends on."""
        dist.recv(tensor, self.members[self.rank - 1], group=self.handle)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every member's value, on every member."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Run `compute` on the first member alone. Every member gets its result, or its failure."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [compute()]
            except Failure as failure:
                outcome = [failure]
        if self.size > 1:
            dist.broadcast_object_list(outcome, self.members[0], group=self.handle)
        if isinstance(outcome[0], Failure):
            raise outcome[0]
        return outcome[0]


def rank_table(tensor: int, pipeline: int, data: int) -> np.ndarray:
    """[stage, data rank, tensor rank]. A tensor group's ranks are neighbours, so they share a node."""
    return np.arange(pipeline * data * tensor).reshape(pipeline, data, tensor)


@dataclass(frozen=True)
class Grid:
    """This rank's groups. The default is one process on the CPU, and needs no `torch.distributed`."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    world: Group = Group()
    tensor: Group = Group()
    pipeline: Group = Group()
    data: Group = Group()

    @classmethod
    def form(cls, device: torch.device, tensor: int, pipeline: int) -> Self:
        table = rank_table(tensor, pipeline, dist.get_world_size() // (tensor * pipeline))
        stages, replicas, shards = (
            Group.among(np.moveaxis(table, axis, -1).reshape(-1, table.shape[axis]).tolist()) for axis in range(3)
        )
        world = Group(tuple(range(table.size)), dist.get_rank(), dist.group.WORLD)
        return cls(
            device, world, tensor=shards.with_shared_memory(), pipeline=stages, data=replicas.with_shared_memory()
        )

    @property
    def is_main(self) -> bool:
        return self.world.rank == 0
