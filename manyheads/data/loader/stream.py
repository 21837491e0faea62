"""The order of training examples, cut into steps and micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manyheads.data.examples import Examples
from manyheads.data.loader.order import Order, Run


@dataclass(frozen=True)
class MicroBatch:
    examples: Examples
    source_offset: int = 0  # tokens before this micro-batch in the step's whole batch
    target_offset: int = 0
    is_dummy: bool = False  # counts for nothing; keeps a rank with no sentence in step with the others

    def as_sequences(self, copies: int = 1) -> "MicroBatch":
        """Return what the model is given: each example this many times in a row, and each group as its members.

        An example's copies follow it, so that their offsets do not depend on where the step was cut.
        """
        examples = self.examples if copies == 1 else self.examples.take(np.arange(len(self.examples)).repeat(copies))
        return MicroBatch(examples.ungrouped(), copies * self.source_offset, copies * self.target_offset, self.is_dummy)


class StepCounts(NamedTuple):
    """How much a whole step has, over all ranks. Each sum over a micro-batch is divided by one of these."""

    source_tokens: float
    labels: float  # each by its weight
    examples: float

    def times(self, copies: int) -> "StepCounts":
        return StepCounts(*(copies * count for count in self))


ONE_OF_EACH = StepCounts(1, 1, 1)  # where sums are wanted, and not means


@dataclass(frozen=True)
class StepData:
    micro_batches: list[MicroBatch]  # this data rank's
    counts: StepCounts
    target_tokens: int  # over all ranks
    next_position: int


def training_steps(
    order: Order, position: int, batch_tokens: int, micro_batch_tokens: int, rank: int, ranks: int
) -> Iterator[StepData]:
    """Each step takes the next examples that fit in `batch_tokens` on both sides."""
    return (own for (own,) in steps_of_ranks(order, position, batch_tokens, micro_batch_tokens, [rank], ranks))


def steps_of_ranks(
    order: Order, position: int, batch_tokens: int, micro_batch_tokens: int, wanted: Sequence[int], ranks: int
) -> Iterator[list[StepData]]:
    for runs in _fill_batches(order.windows(position), batch_tokens):
        lengths = np.concatenate([window.lengths[indices] for window, indices in runs])
        position += len(lengths)
        source_tokens, target_tokens = lengths.sum(axis=0).tolist()
        shares = _shares(runs, lengths, micro_batch_tokens, wanted, ranks)
        labels = sum(float(window.label_totals[indices].sum()) for window, indices in runs)
        counts = StepCounts(source_tokens, labels, len(lengths))
        yield [StepData(share, counts, target_tokens, position) for share in shares]


def share_examples(examples: Examples, micro_batch_tokens: int, rank: int, ranks: int) -> list[MicroBatch]:
    """One data rank's micro-batches of `examples`. Every rank gets as many."""
    return _shares([(examples, np.arange(len(examples)))], examples.lengths, micro_batch_tokens, [rank], ranks)[0]


def _fill_batches(windows: Iterator[Run], batch_tokens: int) -> Iterator[list[Run]]:
    runs: list[Run] = []
    room = np.full(2, batch_tokens)
    for window, order in windows:
        before = _tokens_before(window.lengths[order])
        start = 0
        while True:
            stop = _furthest(before, start, room)
            runs.append((window, order[start:stop]))
            if stop == len(order):  # the batch runs on into the next window, or the next epoch
                room -= before[:, stop] - before[:, start]
                break
            if not any(len(indices) for _, indices in runs):
                raise ValueError(f"an example is longer than a batch of {batch_tokens} tokens")
            yield runs
            runs, room, start = [], np.full(2, batch_tokens), stop


def _tokens_before(lengths: np.ndarray) -> np.ndarray:
    """[2, examples + 1]: the source and target tokens before each example, and after the last."""
    before = np.zeros((2, len(lengths) + 1), np.int64)
    np.cumsum(lengths.T, axis=1, out=before[:, 1:])
    return before


def _furthest(before: np.ndarray, start: int, room: np.ndarray) -> int:
    """Where the longest run of examples from `start` that fits in `room` stops."""
    return min(
        int(side.searchsorted(side[start] + limit, "right")) - 1 for side, limit in zip(before, room, strict=True)
    )


def _cut(before: np.ndarray, limit: int, ranks: int) -> np.ndarray:
    """Bounds of the fewest micro-batches, a multiple of `ranks`, that keep within `limit`; as even as can be."""
    examples = before.shape[1] - 1
    full = [0]
    while full[-1] < examples:
        full.append(max(_furthest(before, full[-1], np.full(2, limit)), full[-1] + 1))
    count = -(-(len(full) - 1) // ranks) * ranks
    work = before.sum(axis=0)
    even = np.searchsorted((work[:-1] + work[1:]) / 2, np.linspace(0, work[-1], count + 1))
    if np.diff(before[:, even]).max() <= limit:
        return even
    return np.pad(full, (0, count + 1 - len(full)), mode="edge")


def _shares(
    runs: list[Run], lengths: np.ndarray, limit: int, wanted: Sequence[int], ranks: int
) -> list[list[MicroBatch]]:
    before = _tokens_before(lengths)
    bounds, shortest = _cut(before, limit, ranks).tolist(), int(np.diff(before.sum(axis=0)).argmin())

    def micro_batch(start: int, stop: int) -> MicroBatch:
        if start == stop:
            return MicroBatch(_take(runs, shortest, shortest + 1), is_dummy=True)
        return MicroBatch(_take(runs, start, stop), int(before[0, start]), int(before[1, start]))

    return [list(map(micro_batch, bounds[rank:-1:ranks], bounds[rank + 1 :: ranks])) for rank in wanted]


def _take(runs: list[Run], start: int, stop: int) -> Examples:
    parts = []
    for window, indices in runs:
        if start < len(indices) and stop > 0:
            parts.append(window.take(indices[max(start, 0) : stop]))
        start, stop = start - len(indices), stop - len(indices)
    return Examples.join(parts)
