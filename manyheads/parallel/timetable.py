"""The pipeline schedules that DeepSpeed lacks, for any count of passes: Megatron-LM's interleaving, and zero bubble.

Rank r of P has the stages r, r + P and so on, which are its virtual stages. Each rank works out the whole timetable.
So all begin their exchanges in one order, and cannot deadlock even where a send waits for its receiver.

Under zero bubble (Qi et al., 2024), a backward pass makes only the gradients that the stage before waits for. Those of
the weights follow later, the last of them while the pipeline drains.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """One forward or backward pass of a micro-batch through a stage."""

    is_backward: bool
    micro_batch: int
    stage: int

    def following(self, stages: int) -> "Pass | None":
        """Return the pass that needs this one's result, or None after the first stage's backward pass."""
        if self.is_backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return self._replace(stage=self.stage + 1) if self.stage + 1 < stages else self._replace(is_backward=True)


# What is received or sent is the input of that pass. `weights` makes the gradients that a backward pass has put off.
Action = tuple[Literal["receive", "run", "send", "weights"], Pass]


class Schedule(NamedTuple):
    """The shape of a pipeline, from which each rank's order of work follows."""

    ranks: int
    virtual_stages: int = 1
    zero_bubble: bool = False

    def warm_up_passes(self, rank: int) -> int:
        """Return how many forward passes a rank makes before it alternates them with backward passes.

        It holds the activations of one more than these.
        """
        for_each_later_rank = 2 if self.virtual_stages > 1 and not self.zero_bubble else 1
        return for_each_later_rank * (self.ranks - rank - 1) + (self.virtual_stages - 1) * self.ranks

    def defers(self, stage: int) -> bool:
        """Return whether a stage puts off its weights' gradients. The first has no stage that waits for it."""
        return self.zero_bubble and stage > 0

    def passes_deferred(self, rank: int) -> int:
        """Return how many backward passes' weights wait on a rank while it goes on. It has so many fewer under way."""
        return rank if self.zero_bubble else 0


@lru_cache(maxsize=16)
def timetable(schedule: Schedule, rank: int, micro_batches: int) -> list[Action]:
    """Return what this rank receives, runs and sends in a step, in order.

    The order comes from simulating all the ranks, with a whole backward pass that takes twice as long as a forward one.
    """
    ranks = schedule.ranks
    stages = ranks * schedule.virtual_stages
    queues = [deque(_with_weights(schedule, owner, _order(schedule, owner, micro_batches))) for owner in range(ranks)]
    ready_at = {Pass(False, micro_batch, 0): 0 for micro_batch in range(micro_batches)}
    clocks = [0] * ranks
    events: list[tuple[int, int, Action]] = []  # at one time, the exchanges come first, by their senders
    while any(queues):
        for owner, queue in enumerate(queues):
            while queue and queue[0][1] in ready_at:
                action, current = queue.popleft()
                start = max(clocks[owner], ready_at[current])
                stop = start + (2 if current.is_backward and not schedule.defers(current.stage) else 1)
                clocks[owner] = stop
                if owner == rank:
                    events.append((start, ranks, (action, current)))
                following = current.following(stages)
                if following is None or action == "weights":
                    continue
                ready_at[following] = stop
                receiver = following.stage % ranks
                if owner != receiver and rank in (owner, receiver):
                    events.append((stop, owner, ("send" if owner == rank else "receive", following)))
    return [action for _, _, action in sorted(events)]


def _order(schedule: Schedule, rank: int, micro_batches: int) -> Iterator[Pass]:
    """Yield a rank's passes in the order that it runs them: the warm-up, one of each kind by turns, and the rest.

    Micro-batches go round in groups of one for each rank. Those that the last group lacks are passed over.
    """
    ranks = schedule.ranks
    stages = [rank + ranks * virtual_stage for virtual_stage in range(schedule.virtual_stages)]
    forward: list[Pass] = []
    backward: list[Pass] = []
    for first in range(0, micro_batches, ranks):
        group = range(first, first + ranks)
        forward += [Pass(False, micro_batch, stage) for stage in stages for micro_batch in group]
        backward += [Pass(True, micro_batch, stage) for stage in reversed(stages) for micro_batch in group]
    ahead = min(schedule.warm_up_passes(rank), len(forward))
    passes = forward[:ahead]
    for pair in zip(forward[ahead:], backward, strict=False):
        passes.extend(pair)
    passes += backward[len(forward) - ahead :]
    for planned in passes:
        if planned.micro_batch < micro_batches:
            yield planned


def _with_weights(schedule: Schedule, rank: int, passes: Iterable[Pass]) -> Iterator[Action]:
    """Yield a rank's passes, with the weights of each backward pass that puts them off as late as they may be."""
    waiting: deque[Pass] = deque()
    for planned in passes:
        yield "run", planned
        if planned.is_backward and schedule.defers(planned.stage):
            waiting.append(planned)
        if len(waiting) > schedule.passes_deferred(rank):
            yield "weights", waiting.popleft()
    for planned in waiting:
        yield "weights", planned
