"""The data ranks of a team take turns to read the corpus for all of it, so that it is not read once by each."""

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
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def scatter(self, values: list | None, source: int) -> Any: ...


def reader_group_size(data_ranks: int) -> int:
    """1 if each is to read for itself."""
    return max((size for size in range(FEWEST_RANKS, _MOST_RANKS + 1) if data_ranks % size == 0), default=1)


def steps_in_rotation(
    order: Order, position: int, batch_tokens: int, micro_batch_tokens: int, rank: int, ranks: int, team: ReaderGroup
) -> Iterator[StepData]:
    """The same as `training_steps`, for a team of neighbours. What the reader cannot read fails on all of them."""
    members = range(rank - team.rank, rank - team.rank + team.size)
    for reader in cycle(range(team.size)):
        steps = steps_of_ranks(order, position, batch_tokens, micro_batch_tokens, members, ranks)
        for _ in range(math.ceil(_WINDOWS_A_TURN * order.window_tokens / batch_tokens)):
            try:
                shares: list | None = next(steps) if reader == team.rank else None
            except (Failure, OSError) as error:
                shares = [error] * team.size
            if isinstance(own := team.scatter(shares, reader), Exception):
                raise own
            position = own.next_position
            yield own
