"""The interleaved pipeline schedule of Megatron-LM, for any count of passes.

Rank r of P has the stages r, r + P and so on, and takes turns between them. Each rank works out the whole timetable.
So all begin their exchanges in one order, and cannot deadlock even where a send waits for its receiver.
"""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """Of a micro-batch through a stage."""

    is_backward: bool
    micro_batch: int
    stage: int

    def following(self, stages: int) -> "Pass | None":
        """The one that needs its result."""
        if self.is_backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return self._replace(stage=self.stage + 1) if self.stage + 1 < stages else self._replace(is_backward=True)


Action = tuple[Literal["receive", "run", "send"], Pass]  # what is received or sent is the input of that pass


def warm_up_passes(rank: int, ranks: int, virtual_stages: int) -> int:
    """The forward passes that a rank makes before it alternates. It holds the activations of one more than these."""
    return 2 * (ranks - rank - 1) + (virtual_stages - 1) * ranks


@lru_cache(maxsize=16)
def timetable(rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> list[Action]:
    stages, queues = (
        ranks * virtual_stages,
        [deque(_order(each, ranks, virtual_stages, micro_batches)) for each in range(ranks)],
    )
    ready, clocks = {Pass(False, micro_batch, 0): 0 for micro_batch in range(micro_batches)}, [0] * ranks
    events: list[tuple[int, int, Action]] = []  # at one time, the exchanges come first, by their senders
    while any(queues):
        for owner, queue in enumerate(queues):
            while queue and queue[0] in ready:
                start = max(clocks[owner], ready[this := queue.popleft()])
                clocks[owner] = stop = start + (2 if this.is_backward else 1)
                events += [(start, ranks, ("run", this))] if owner == rank else []
                if following := this.following(stages):
                    ready[following], receiver = stop, following.stage % ranks
                    if owner != receiver and rank in (owner, receiver):
                        events.append((stop, owner, ("send" if owner == rank else "receive", following)))
    return [action for *_, action in sorted(events)]


def _order(rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> Iterator[Pass]:
    """Micro-batches go round in groups of one for each rank. Those that the last group lacks are passed over."""
    forward, backward = (
        [
            Pass(
                is_backward,
                micro_batch,
                rank + ranks * (virtual_stages - 1 - virtual_stage if is_backward else virtual_stage),
            )
            for first in range(0, micro_batches, ranks)
            for virtual_stage in range(virtual_stages)
            for micro_batch in range(first, first + ranks)
        ]
        for is_backward in (False, True)
    )
    ahead = min(warm_up_passes(rank, ranks, virtual_stages), len(forward))
    alternating = (each for pair in zip(forward[ahead:], backward, strict=False) for each in pair)
    passes = (*forward[:ahead], *alternating, *backward[len(forward) - ahead :])
    return (each for each in passes if each.micro_batch < micro_batches)
