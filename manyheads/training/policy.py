"""When a run logs, validates, saves, rolls back and stops. It only decides: the loop acts, so this needs no ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from manyheads.checkpoint.progress import Progress
from manyheads.config.schema import Config

_MOST_SKIPPED_WHILE_HEALTHY = 1  # steps in a row. A run that has diverged must not push out its good checkpoints


class Requests(NamedTuple):
    """What the ranks have agreed on at the end of a step, from their clocks, their signals and their data."""

    save_by_clock: bool = False  # `train.checkpoint_minutes` have passed
    save_to_resume: bool = False  # the job has gone long enough without any checkpoint
    data_failed: bool = False  # the next step's data cannot be read
    stop: bool = False
    save_failed: bool = False  # in the background
    hold_snapshot: bool = True  # a rank is not yet ready for one
    steer: bool = False  # `manyheads change` has left a request, which may set the next two
    save_now: bool = False
    validate_now: bool = False


class Saving(NamedTuple):
    """What is to be done about a checkpoint after a step."""

    saves: bool
    is_scheduled: bool  # by steps or by the clock, so that it counts for the average
    is_a_way_back: bool  # a later rollback may return to it
    is_last: bool  # the loop ends, so the save must be complete first
    takes_a_snapshot: bool = False


@dataclass(frozen=True)
class LoopPolicy:
    """Each answer follows from the config, the progress and the requests, so every rank gives the same one."""

    config: Config

    def logs_layers(self, step: int) -> bool:
        """Return whether this step's gradient and update norms are logged for each layer."""
        return _is_due(step, self.config.train.layer_norms_every)

    def logs(self, step: int) -> bool:
        """Return whether this step's metrics are logged."""
        train = self.config.train
        return _is_due(step, train.log_every) or self.logs_layers(step) or step == train.steps

    def validates(self, step: int) -> bool:
        """Return whether a run that has validation validates after this step."""
        return _is_due(step, self.config.train.validate_every) or step == self.config.train.steps

    def has_diverged(self, progress: Progress) -> bool:
        """Return whether so many steps in a row were skipped that the run cannot go on from these weights."""
        return progress.skipped_in_a_row >= self.config.train.max_skipped_steps

    def rolls_back(self, progress: Progress) -> bool:
        """Return whether the run has diverged, and may still go back to an earlier checkpoint's weights."""
        return self.has_diverged(progress) and len(progress.rollbacks) < self.config.train.rollbacks

    def saving(self, progress: Progress, requests: Requests, has_rolled_back: bool = False) -> Saving:
        """Decide on the checkpoint of the step that `progress` has just reached."""
        by_steps = _is_due(progress.step, self.config.train.checkpoint_every)
        is_scheduled = by_steps or requests.save_by_clock
        is_among_best = progress.step in progress.ranked_steps(self.config)[: self.config.average.best or 1]
        is_wanted = is_scheduled or is_among_best or requests.save_to_resume
        is_healthy = progress.skipped_in_a_row <= _MOST_SKIPPED_WHILE_HEALTHY
        is_last = requests.stop or requests.data_failed or progress.is_finished(self.config)
        saves = (is_wanted and is_healthy) or is_last or has_rolled_back or requests.save_now
        return Saving(
            saves=saves,
            is_scheduled=is_scheduled,
            is_a_way_back=by_steps and is_healthy,
            is_last=is_last,
            takes_a_snapshot=is_healthy and not (saves or requests.hold_snapshot),
        )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
