"""A group of ranks, and the exchanges between them."""

import pickle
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

_MOST_VALUES_A_MESSAGE = 1 << 26


@dataclass(frozen=True)
class Group:
    """Ranks that work together. The default is a group of one, whose collectives do nothing."""

    members: tuple[int, ...] = (0,)  # global ranks
    rank: int = 0  # this process's place among them
    exchange: Exchange | None = None

    @classmethod
    def among(cls, partition: Iterable[Sequence[int]], backend: Backend, library: str | None = None) -> Self:
        """Form a group of each list of ranks in `partition`, and return this rank's: itself alone if it is in none.

        Every rank of the job must call this with the same `partition`. `library` is torch.distributed's backend.
        """
        group = cls((dist.get_rank(),))
        for members in partition:
            handle = dist.new_group(list(members), backend=library) if len(members) > 1 else None
            if handle and dist.get_rank() in members:
                group = cls(tuple(members), list(members).index(dist.get_rank()), backend.exchange(handle))
        return group

    @classmethod
    def of_all(cls) -> Self:
        """Return the group of all the job's ranks."""
        ranks = tuple(range(dist.get_world_size()))
        return cls(
            ranks, dist.get_rank(), Exchange(cast(dist.ProcessGroup, dist.group.WORLD)) if len(ranks) > 1 else None
        )

    @property
    def size(self) -> int:
        return len(self.members)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace the tensor with its sum over the members, and return it."""
        if self.exchange:
            self.exchange.sum_(tensor)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        """Replace the tensor with its element-wise maximum over the members, and return it."""
        if self.exchange:
            self.exchange.max_(tensor)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        """Replace the tensor with that of the member at place `source` in the group, and return it."""
        if self.exchange:
            self.exchange.broadcast_(tensor, self.members[source])
        return tensor

    def shard(self, flat: Tensor) -> Tensor:
        """Return a view of this rank's part of a flat tensor, which has an equal part for each member."""
        return flat.view(self.size, -1)[self.rank]

    def reduce_scatter_(self, flat: Tensor) -> Wait:
        """Begin to sum each member's shard of `flat` on that member, in place. Return the wait for it."""
        return self.exchange.reduce_scatter_(flat) if self.exchange else done

    def all_gather_(self, flat: Tensor) -> Wait:
        """Begin to fill each other member's shard of `flat` from that member. Return the wait for it."""
        return self.exchange.all_gather_(flat) if self.exchange else done

    def all_gather_together_(self, flats: list[Tensor]) -> Wait:
        """Begin an `all_gather_` of several tensors of one type. Return the wait for them all."""
        return self.exchange.all_gather_together_(flats) if self.exchange else done

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each member its count in `sent` of the rows, in order, and return the rows that arrive.

        `received` has the count that comes from each member.
        """
        return self.exchange.all_to_all(rows.contiguous(), sent, received) if self.exchange else rows

    def send_on(self, tensor: Tensor) -> None:
        """Send a tensor to the next member, or from the last to the first."""
        cast(Exchange, self.exchange).send(tensor.contiguous(), self.members[(self.rank + 1) % self.size])

    def receive_(self, tensor: Tensor) -> Tensor:
        """Fill `tensor` with what the rank before this one sends on."""
        cast(Exchange, self.exchange).receive_(tensor, self.members[self.rank - 1])
        return tensor

    def shift(self, sent: Tensor, received: Tensor, distance: int) -> None:
        """Send a flat tensor to the member this far ahead, round the group, and fill one from that as far behind."""
        exchange = cast(Exchange, self.exchange)
        ahead = self.members[(self.rank + distance) % self.size]
        behind = self.members[self.rank - distance]
        waits = [exchange.begin_receive_(part, behind) for part in received.split(_MOST_VALUES_A_MESSAGE) if len(part)]
        waits += [exchange.begin_send(part, ahead) for part in sent.split(_MOST_VALUES_A_MESSAGE) if len(part)]
        for wait in waits:
            wait()

    def shifted(self, value: Value, distance: int) -> Value:
        """Do what `shift` does for a Python value, and return the one that arrives. The group must be on the host."""
        sent = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        size = torch.zeros(1, dtype=torch.int64)
        self.shift(torch.tensor([len(sent)]), size, distance)
        received = torch.empty(int(size), dtype=torch.uint8)
        self.shift(sent, received, distance)
        return pickle.loads(received.numpy().tobytes())  # from the job's own ranks, as in torch's `gather_object`

    def gather(self, value: Value) -> list[Value]:
        """Return every member's Python value, in order, on every member."""
        values = [value] * self.size
        if self.exchange:
            dist.all_gather_object(values, value, group=self.exchange.handle)
        return values

    def table(self, numbers: list[float], device: torch.device) -> Tensor:
        """Return every member's numbers as [members, numbers], on the host of every member."""
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        rows[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        return self.sum_(rows.to(device)).cpu()

    def merged(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """Merge all the members' values in order, and return the result on the first. The others get only a part.

        They meet in pairs, so none handles more than a few.
        """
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
        """Return this member's entry of `values`, which only the member at place `source` need have."""
        received: list[Any] = list(values) if values else [None]
        if self.exchange:
            dist.scatter_object_list(received, values, self.members[source], self.exchange.handle)
        return cast(Value, received[0])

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
