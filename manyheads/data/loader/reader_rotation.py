"""The data ranks of a reader group take turns to read the corpus for all, so that it is not read once by each."""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import Any, Protocol

from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import StepData, steps_of_ranks
from manyheads.errors import Failure

FEWEST_RANKS = 8  # fewer are quicker to read for themselves
_MOST_RANKS = 512  # a reader cuts a share for each, in Python, which holds up its own training thread
_WINDOWS_A_TURN = 4  # a turn begins within a window, which is then read twice


class ReaderGroup(Protocol):
    """Some neighbouring data ranks, any of which can send a value to each of the others."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def scatter(self, values: list | None, source: int) -> Any:
        """Return this rank's item of the `values` that the rank `source` gives. The others give None."""


def reader_group_size(data_ranks: int) -> int:
    """Return how many ranks form a reader group: the largest suitable divisor, or 1 if each is to read for itself."""
    return max((size for size in range(FEWEST_RANKS, _MOST_RANKS + 1) if data_ranks % size == 0), default=1)


def steps_in_rotation(
    order: Order,
    position: int,
    batch_tokens: int,
    micro_batch_tokens: int,
    rank: int,
    ranks: int,
    reader_group: ReaderGroup,
    growth: float = 0.0,
) -> Iterator[StepData]:
    """Yield the same steps as `training_steps`, with the group's ranks taking turns to read for all of them.

    Every rank of the group must call this. What the reader cannot read fails on all of them.
    """
    first_member = rank - reader_group.rank
    members = range(first_member, first_member + reader_group.size)
    for reader in cycle(range(reader_group.size)):
        steps = steps_of_ranks(order, position, batch_tokens, micro_batch_tokens, members, ranks, growth)
        for _ in range(math.ceil(_WINDOWS_A_TURN * order.window_tokens / batch_tokens)):
            try:
                shares: list | None = next(steps) if reader == reader_group.rank else None
            except (Failure, OSError) as error:
                shares = [error] * reader_group.size
            share = reader_group.scatter(shares, reader)
            if isinstance(share, Exception):
                raise share
            position = share.next_position
            yield share
