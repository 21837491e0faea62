"""Many data ranks take turns to read the corpus for all, so that it is read once and not once by each."""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import Any, Protocol

from manyheads.data.loader.order import Order
from manyheads.data.loader.stream import StepData, steps_of_ranks
from manyheads.errors import Failure

FEWEST_RANKS = 8  # fewer are quicker to read for themselves
_WINDOWS_A_TURN = 4  # a turn begins within a window, which is then read twice


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def scatter(self, values: list | None, source: int) -> Any: ...


def steps_in_turns(
    order: Order, position: int, batch_tokens: int, micro_batch_tokens: int, ranks: Ranks
) -> Iterator[StepData]:
    """The same as `training_steps`. What the reader cannot read fails on every rank."""
    for reader in cycle(range(ranks.size)):
        steps = steps_of_ranks(order, position, batch_tokens, micro_batch_tokens, range(ranks.size), ranks.size)
        for _ in range(math.ceil(_WINDOWS_A_TURN * order.window_tokens / batch_tokens)):
            try:
                shares: list | None = next(steps) if reader == ranks.rank else None
            except (Failure, OSError) as error:
                shares = [error] * ranks.size
            if isinstance(own := ranks.scatter(shares, reader), Exception):
                raise own
            position = own.next_position
            yield own
