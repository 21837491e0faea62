"""A group of ranks, and the exchanges between them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from manyheads.backends.exchange import Exchange, Wait, done
from manyheads.backends.generic import Backend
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

    def all_gather_together_(self, flats: list[Tensor]) -> Wait:
        """Begin to do so for several tensors of one type."""
        return self.exchange.all_gather_together_(flats) if self.exchange else done

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return self.exchange.all_to_all(rows.contiguous(), sent, received) if self.exchange else rows

    def send_on(self, tensor: Tensor) -> None:
        """To the next rank, and from the last to the first."""
        cast(Exchange, self.exchange).send(tensor.contiguous(), self.members[(self.rank + 1) % self.size])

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

    def table(self, numbers: list[float], device: torch.device) -> Tensor:
        """[members, numbers], on the host of every member."""
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        rows[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        return self.sum_(rows.to(device)).cpu()

    def merged(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """All members' values, in order, on the first member. They meet in pairs, so none handles more than a few."""
        distance = 1
        while self.exchange and distance < self.size:
            if self.rank & distance:
                dist.send_object_list([value], self.members[self.rank - distance], self.exchange.handle)
                break
            if self.rank + distance < self.size:
                received: list[Any] = [None]
                dist.recv_object_list(received, self.members[self.rank + distance], self.exchange.handle)
                value = merge(value, received[0])
            distance *= 2
        return value

    def scatter(self, values: list[Value] | None, source: int) -> Value:
        """This member's, of the values that `source` has for all."""
        own: list[Any] = list(values) if values else [None]
        if self.exchange:
            dist.scatter_object_list(own, values, self.members[source], self.exchange.handle)
        return cast(Value, own[0])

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


ALONE = Group()  # this process by itself
