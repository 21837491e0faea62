"""The order of training examples, cut into steps and micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manyheads.data.examples import Examples
from manyheads.data.loader.order import Order, Run

_SAMPLED_EXAMPLES = 500_000
_WEIGHTS_OF_WORK = (1, 0.5, 0.25, 0.1, 0)  # beside tokens, in the cuts that are tried in turn


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one forward pass on one data rank, and where they lie in the step's whole batch."""

    examples: Examples
    source_offset: int = 0  # tokens before this micro-batch in the step's whole batch
    target_offset: int = 0
    is_dummy: bool = False  # counts for nothing; keeps a rank with no sentence in step with the others

    def as_sequences(self, copies: int = 1) -> "MicroBatch":
        """Return what the model is given: each group as its members, and each of those this many times in a row.

        An example's copies follow it, so that their offsets do not depend on where the step was cut.
        """
        examples = self.examples.ungrouped()
        if copies > 1:
            examples = examples.take(np.arange(len(examples)).repeat(copies))
        return MicroBatch(examples, copies * self.source_offset, copies * self.target_offset, self.is_dummy)


class StepCounts(NamedTuple):
    """How much a whole step has, over all ranks. Each sum over a micro-batch is divided by one of these."""

    source_tokens: int
    labels: int
    examples: int
    mean_label_weight: float = 1.0

    def times(self, copies: int) -> "StepCounts":
        """Return the counts of a step that has each example this many times."""
        return StepCounts(
            copies * self.source_tokens, copies * self.labels, copies * self.examples, self.mean_label_weight
        )


ONE_OF_EACH = StepCounts(1, 1, 1)  # where sums are wanted, and not means


@dataclass(frozen=True)
class StepData:
    """One data rank's micro-batches of a step, with the whole step's counts and the position after it."""

    micro_batches: list[MicroBatch]  # this data rank's
    counts: StepCounts
    target_tokens: int  # over all ranks
    next_position: int


def training_steps(
    order: Order, position: int, batch_tokens: int, micro_batch_tokens: int, rank: int, ranks: int, growth: float = 0.0
) -> Iterator[StepData]:
    """Yield one data rank's share of each step, without end, starting at `position` in the order.

    Each step takes the next examples that fit in `batch_tokens` on both sides. Its micro-batches are balanced by
    their work, of which a token has the share `growth` more for each token of its example's longer side.
    """
    steps = steps_of_ranks(order, position, batch_tokens, micro_batch_tokens, [rank], ranks, growth)
    return (step for (step,) in steps)


def steps_of_ranks(
    order: Order,
    position: int,
    batch_tokens: int,
    micro_batch_tokens: int,
    wanted: Sequence[int],
    ranks: int,
    growth: float = 0.0,
) -> Iterator[list[StepData]]:
    """Yield, for each step from `position` on, the shares of the `wanted` ranks among `ranks` data ranks."""
    for runs in _fill_batches(order.windows(position), batch_tokens):
        lengths = np.concatenate([window.lengths[indices] for window, indices in runs])
        position += len(lengths)
        source_tokens, target_tokens = lengths.sum(axis=0).tolist()
        shares = _shares(runs, lengths, micro_batch_tokens, wanted, ranks, growth)
        weight = sum(float(window.label_totals[indices].sum()) for window, indices in runs)
        counts = StepCounts(source_tokens, target_tokens, len(lengths), weight / target_tokens if weight else 1.0)
        yield [StepData(share, counts, target_tokens, position) for share in shares]


def examples_a_step(order: Order, batch_tokens: int) -> float:
    """Return the mean count of examples in a step, from the steps of the first epoch or of a large sample of it."""
    wanted = min(sum(order.per_epoch), _SAMPLED_EXAMPLES)
    counts: list[int] = []
    for runs in _fill_batches(order.windows(order.data.short_first), batch_tokens):
        counts.append(sum(len(indices) for _, indices in runs))
        wanted -= counts[-1]
        if wanted <= 0:
            break
    return sum(counts) / len(counts)


def steps_of_short_examples(order: Order, batch_tokens: int) -> float:
    """Return the steps that the examples of `data.short_first` take, with their share of the last one."""
    batches = _fill_batches(order.windows(0), batch_tokens)
    steps = 0.0
    left = order.data.short_first
    while left > 0:
        examples = sum(len(indices) for _, indices in next(batches))
        steps += min(left / examples, 1)
        left -= examples
    return steps


def share_examples(examples: Examples, micro_batch_tokens: int, rank: int, ranks: int) -> list[MicroBatch]:
    """Return one data rank's micro-batches of `examples`. Every rank gets as many."""
    whole = (examples, np.arange(len(examples)))
    return _shares([whole], examples.lengths, micro_batch_tokens, [rank], ranks)[0]


def _fill_batches(windows: Iterator[Run], batch_tokens: int) -> Iterator[list[Run]]:
    """Yield each step's batch, as runs of the next examples that together fit in `batch_tokens` on both sides."""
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
            runs = []
            room = np.full(2, batch_tokens)
            start = stop


def _tokens_before(lengths: np.ndarray) -> np.ndarray:
    """Return the source and target tokens before each example and after the last, of shape [2, examples + 1]."""
    before = np.zeros((2, len(lengths) + 1), np.int64)
    np.cumsum(lengths.T, axis=1, out=before[:, 1:])
    return before


def _furthest(before: np.ndarray, start: int, room: np.ndarray) -> int:
    """Return where the longest run of examples from `start` that fits in `room` on both sides stops."""
    return min(
        int(side.searchsorted(side[start] + limit, "right")) - 1 for side, limit in zip(before, room, strict=True)
    )


def _cut(before: np.ndarray, work_before: np.ndarray, limit: int, ranks: int) -> np.ndarray:
    """Return the bounds of the fewest micro-batches, a multiple of `ranks`, that keep within `limit` tokens.

    Their work is as even as that allows. Some may be empty, and an example over the limit is a micro-batch by itself.
    """
    examples = before.shape[1] - 1
    full = [0]  # the bounds if each micro-batch is filled before the next
    while full[-1] < examples:
        start = full[-1]
        full.append(max(_furthest(before, start, np.full(2, limit)), start + 1))
    count = -(-(len(full) - 1) // ranks) * ranks
    tokens = before.sum(axis=0)
    for weight in _WEIGHTS_OF_WORK if work_before[-1] > tokens[-1] else (0,):
        cost = tokens + weight * (work_before - tokens)
        even = np.searchsorted((cost[:-1] + cost[1:]) / 2, np.linspace(0, cost[-1], count + 1))
        if np.diff(before[:, even]).max() <= limit:
            return even
    return np.pad(full, (0, count + 1 - len(full)), mode="edge")


def _dealt(work: np.ndarray, ranks: int) -> np.ndarray:
    """Return the micro-batches of each round and rank, [rounds, ranks], given the work of each.

    A round has those of like work, since ranks that exchange in each pass wait for the slowest. Its heaviest goes to
    the rank that has had least so far.
    """
    rounds = np.argsort(-work, kind="stable").reshape(-1, ranks)
    so_far = np.zeros(ranks)
    for of_round in rounds:
        of_round[np.argsort(so_far, kind="stable")] = of_round.copy()
        so_far += work[of_round]
    return rounds


def _shares(
    runs: list[Run], lengths: np.ndarray, limit: int, wanted: Sequence[int], ranks: int, growth: float = 0.0
) -> list[list[MicroBatch]]:
    """Cut a batch into micro-batches of up to `limit` tokens, deal them to the ranks, and return the `wanted` ranks'.

    An empty micro-batch becomes a dummy that holds the batch's shortest example.
    """
    before = _tokens_before(lengths)
    work_before = np.cumsum(np.append(0, lengths.sum(axis=1) * (1 + growth * lengths.max(axis=1))))
    bounds = _cut(before, work_before, limit, ranks)
    rounds = np.arange(len(bounds) - 1).reshape(-1, ranks)
    if growth and len(rounds) > 1 and ranks > 1:
        rounds = _dealt(np.diff(work_before[bounds]), ranks)
    shortest = int(np.diff(before.sum(axis=0)).argmin())

    def micro_batch(number: int) -> MicroBatch:
        start, stop = bounds[number : number + 2].tolist()
        if start == stop:
            return MicroBatch(_take(runs, shortest, shortest + 1), is_dummy=True)
        return MicroBatch(_take(runs, start, stop), int(before[0, start]), int(before[1, start]))

    return [list(map(micro_batch, rounds[:, rank])) for rank in wanted]


def _take(runs: list[Run], start: int, stop: int) -> Examples:
    """Return the examples from `start` up to `stop`, counted through the runs one after another."""
    parts = []
    for window, indices in runs:
        if start < len(indices) and stop > 0:
            parts.append(window.take(indices[max(start, 0) : stop]))
        start -= len(indices)
        stop -= len(indices)
    return Examples.join(parts)
