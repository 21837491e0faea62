"""Turning `train.minutes` into `train.steps`, by timing the start of the run.

The rate does not depend on the run's length until it begins to decay. So the run is the same as one that was given that
count of steps from the start, and its recorded config repeats it on any layout.
"""

import logging
import math
from statistics import median
from time import monotonic

from manyheads.config.schema import Config
from manyheads.parallel.group import Group
from manyheads.training.steering import record_config
from manyheads.wording import plural

log = logging.getLogger(__name__)

_FEWEST_TIMED = 4  # steps of this launch. Its first ones may be slow


class Pace:
    """The times of a launch's steps near the run's start. Only the main rank's clock counts."""

    def __init__(self, world: Group, plan: Config, done: int) -> None:
        self._world = world
        self._seconds: list[float] = []
        self._since = monotonic()
        # A later launch may have only the nodes that a fault has left, whose pace must not decide the run's length.
        self._is_timed = plan.train.steps_a_minute is not None and done >= plan.optimizer.warmup_steps

    def after(self, step: int, plan: Config) -> Config:
        """Time a step, and return the plan, with a new length if one is due. Every rank must call this.

        The length is estimated anew as the steps double, so that a run which is too slow for its warm-up still ends.
        """
        now = monotonic()
        seconds = now - self._since
        self._since = now
        if not plan.train.minutes or self._is_timed or step > plan.last_timed_step:
            return plan
        self._seconds.append(seconds)
        is_due = step.bit_count() == 1 or step == plan.last_timed_step
        has_enough = len(self._seconds) >= _FEWEST_TIMED
        if not ((is_due and has_enough) or step == plan.train.steps):
            return plan
        minutes = plan.train.minutes
        steps, steps_a_minute = self._world.from_first(lambda: self._decide(step, plan, minutes))
        return plan.with_steps(steps).with_pace(steps_a_minute)

    def _decide(self, step: int, plan: Config, minutes: float) -> tuple[int, float]:
        """Return the count of steps that the run has time for and its steps a minute, and record them."""
        a_step = median(self._seconds[len(self._seconds) // 2 :])  # the first examples may be short, and so quicker
        spent = sum(self._seconds) + a_step * (step - len(self._seconds))
        in_time = step + math.ceil((60 * minutes - spent) / a_step)
        steps = max(plan.with_time_for(in_time).train.steps, step)
        has_warmed_up = step > plan.optimizer.warmup_steps
        if has_warmed_up and plan.level_share and plan.optimizer.decays_to_the_end:
            steps = max(steps, math.ceil(step / plan.level_share))  # in a shorter run, the decay would have begun
        steps_a_minute = max(in_time, steps) / minutes
        timed = plan.with_steps(steps).with_pace(steps_a_minute)
        record_config(timed)
        if step == steps or step >= timed.last_timed_step:
            log.info("train.minutes=%g takes %s", minutes, plural(steps, "step"))
            if steps == plan.train.most_steps and steps < in_time:
                log.info("That is train.most_steps, so the run ends after about %.3g minutes", steps * a_step / 60)
        if in_time <= step < plan.optimizer.warmup_steps:
            log.warning("The time was up within the warm-up: lower optimizer.warmup_steps, or raise train.minutes")
        return steps, steps_a_minute
