"""Where a run's allocated time went. Goodput is the share of it that was spent on steps which were kept."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from manyheads.checkpoint.launches import Allocation, Launch

CAUSES = {
    "steps": "steps that were kept",
    "lost_steps": "steps that were lost",
    "data": "waiting for data",
    "validation": "validation",
    "saving": "saving",
    "faults": "hanging before a fault",
    "starting": "starting",
    "idle_nodes": "idle nodes",
}


class TimeSpent(NamedTuple):
    """A run's allocated seconds by cause, and its GPU-hours."""

    seconds: dict[str, float]
    gpu_hours: float

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def shares(self) -> dict[str, float]:
        """The share of each cause. That of `steps` is the goodput."""
        return {cause: self.seconds[cause] / (self.total or 1) for cause in CAUSES}


def time_spent(launches: Sequence[Launch], allocations: Sequence[Allocation], kept: float = math.inf) -> TimeSpent:
    """Share out the time of these allocations, and of the launches that had none. Steps after `kept` are lost."""
    seconds: dict[str, float] = defaultdict(float)
    outside = [Allocation(each.began, each.updated, each.gpus) for each in launches if not each.is_submitted]
    spans = [*allocations, *outside]
    resumed_from = kept  # the earliest step from which a later launch went on
    following = math.inf  # the step from which the next one did
    for launch in reversed(launches):
        for cause, spent in _of_launch(launch, resumed_from, following).items():
            seconds[cause] += spent * launch.share_of_nodes
            seconds["idle_nodes"] += spent * (1 - launch.share_of_nodes)
        following = launch.first_step
        resumed_from = min(resumed_from, following)
    seconds["starting"] += max(sum(updated - began for began, updated, _ in spans) - sum(seconds.values()), 0)
    gpu_hours = sum((updated - began) * gpus for began, updated, gpus in spans) / 3600
    return TimeSpent({cause: seconds[cause] for cause in CAUSES}, gpu_hours)


def _of_launch(launch: Launch, resumed_from: float, following: float) -> dict[str, float]:
    """Return one launch's seconds by cause. Its steps count as equally long.

    A launch that was killed may have come further than its record says, as the step of the `following` one shows.
    """
    seconds = dict(launch.seconds)
    recorded = launch.step - launch.first_step
    a_step = seconds.get("steps", 0) / max(recorded, 1)
    last = launch.step if launch.has_ended or following == math.inf else max(launch.step, following)
    kept = max(min(last, resumed_from) - launch.first_step - launch.given_up, 0)
    seconds["steps"] = kept * a_step
    seconds["lost_steps"] = (last - launch.first_step - kept) * a_step
    return seconds
