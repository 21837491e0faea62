"""The interleaved pipeline schedule of Megatron-LM, for any count of passes.

Rank r of P has the stages r, r + P and so on, which are its virtual stages. Each rank works out the whole timetable.
So all begin their exchanges in one order, and cannot deadlock even where a send waits for its receiver.
"""

from collections import deque
from collections.abc import Iterator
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


Action = tuple[Literal["receive", "run", "send"], Pass]  # what is received or sent is the input of that pass


def warm_up_passes(rank: int, ranks: int, virtual_stages: int) -> int:
    """Return how many forward passes a rank makes before it alternates them with backward passes.

    It holds the activations of one more than these.
    """
    return 2 * (ranks - rank - 1) + (virtual_stages - 1) * ranks


@lru_cache(maxsize=16)
def timetable(rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> list[Action]:
    """Return what this rank receives, runs and sends in a step, in order.

    The order comes from simulating all the ranks, with a backward pass that takes twice as long as a forward one.
    """
    stages = ranks * virtual_stages
    queues = [deque(_order(owner, ranks, virtual_stages, micro_batches)) for owner in range(ranks)]
    ready_at = {Pass(False, micro_batch, 0): 0 for micro_batch in range(micro_batches)}
    clocks = [0] * ranks
    events: list[tuple[int, int, Action]] = []  # at one time, the exchanges come first, by their senders
    while any(queues):
        for owner, queue in enumerate(queues):
            while queue and queue[0] in ready_at:
                current = queue.popleft()
                start = max(clocks[owner], ready_at[current])
                stop = start + (2 if current.is_backward else 1)
                clocks[owner] = stop
                if owner == rank:
                    events.append((start, ranks, ("run", current)))
                following = current.following(stages)
                if following is None:
                    continue
                ready_at[following] = stop
                receiver = following.stage % ranks
                if owner != receiver and rank in (owner, receiver):
                    events.append((stop, owner, ("send" if owner == rank else "receive", following)))
    return [action for _, _, action in sorted(events)]


def _order(rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> Iterator[Pass]:
    """Yield a rank's passes in the order that it runs them: the warm-up, one of each kind by turns, and the rest.

    Micro-batches go round in groups of one for each rank. Those that the last group lacks are passed over.
    """
    stages = [rank + ranks * virtual_stage for virtual_stage in range(virtual_stages)]
    forward: list[Pass] = []
    backward: list[Pass] = []
    for first in range(0, micro_batches, ranks):
        group = range(first, first + ranks)
        forward += [Pass(False, micro_batch, stage) for stage in stages for micro_batch in group]
        backward += [Pass(True, micro_batch, stage) for stage in reversed(stages) for micro_batch in group]
    ahead = min(warm_up_passes(rank, ranks, virtual_stages), len(forward))
    passes = forward[:ahead]
    for pair in zip(forward[ahead:], backward, strict=False):
        passes.extend(pair)
    passes += backward[len(forward) - ahead :]
    for planned in passes:
        if planned.micro_batch < micro_batches:
            yield planned
