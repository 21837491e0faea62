"""The training loop. Every rank runs it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from manyheads.checkpoint.progress import DIVERGENCE_ADVICE, Progress, Validation
from manyheads.config.schema import Config
from manyheads.data.loader.prefetch import Lookahead
from manyheads.errors import Diverged, Failure, NodeFault, Stopped, on_out_of_memory
from manyheads.parallel.engine import StepResult
from manyheads.parallel.grid import Grid
from manyheads.training.agreement import Agreed, agree
from manyheads.training.callbacks.base import Callback, Recovery
from manyheads.training.checkpoints import Checkpoints
from manyheads.training.hardware_checks import UncheckedSteps
from manyheads.training.launch_clock import LaunchClock
from manyheads.training.monitor import Monitor
from manyheads.training.pace import Pace
from manyheads.training.policy import LoopPolicy, Requests, Saving
from manyheads.training.snapshots import Snapshots
from manyheads.training.steering import Steering
from manyheads.training.stopping import most_unsaved_seconds, stop_file_exists, stop_signal
from manyheads.training.supervision import is_supervised, note_training
from manyheads.training.trainer import Step, Trainer
from manyheads.training.validation import Validator, validation_metrics

log = logging.getLogger(__name__)

VALIDATION_ADVICE = "in validation: lower decode.batch_size or train.valid_beam"


@dataclass
class Loop:
    """The loop itself, which takes the steps, and does after each what the policy decides."""

    trainer: Trainer
    checks: UncheckedSteps
    monitor: Monitor
    clock: LaunchClock
    progress: Progress
    checkpoints: Checkpoints
    snapshots: Snapshots
    steering: Steering
    pace: Pace
    validator: Validator | None
    callbacks: list[Callback]
    scheduled_at: float = field(default_factory=time.monotonic)  # when the last scheduled checkpoint was saved

    @property
    def policy(self) -> LoopPolicy:
        return LoopPolicy(self.trainer.plan)

    def run(self) -> None:
        """Train to the end. A request to stop raises `Stopped`, once the step is saved."""
        progress = self.progress
        self._steps = Lookahead(self.trainer.steps(progress.step, progress.position))
        self.checks.seal()
        self._announce_recovery()
        if self.trainer.grid.is_main:
            note_training()
        self.clock.spend("starting")
        while not progress.is_finished(self.trainer.plan):
            step, result, agreed, data_error = self._take_step()
            number = progress.step
            self._follow(self.pace.after(number, self.trainer.plan))
            metrics = self._metrics(step, result, agreed.loss)
            for callback in self.callbacks:
                callback.after_update(number)
            has_rolled_back = self._roll_back_if_due()
            self.checks.seal()
            self.clock.spend("steps")

            requests = self._steered(agreed.requests)
            bad_node = self._node_to_leave()
            metrics |= self._validate_if_due(requests)
            for callback in self.callbacks:
                callback.on_step(number, metrics)
            self._check_has_not_diverged(result)
            stops = requests.stop or bad_node is not None
            self._save(self.policy.saving(progress, requests._replace(stop=stops), has_rolled_back))
            if requests.steer:
                self.checkpoints.finish()
                self.steering.answer()

            if progress.is_finished(self.trainer.plan):
                break
            if requests.data_failed:
                raise _data_failure(self.trainer.grid, data_error, number)
            if requests.stop:
                self._end()
                raise Stopped(f"Saved step {number} and stopped. The same command goes on from there", agreed.signal)
            if bad_node:
                raise bad_node
        self._end()

    def _take_step(self) -> tuple[Step, StepResult, Agreed, Exception | None]:
        """Take the next step, and settle it with the other ranks. Also return any error in the following one's data."""
        progress = self.progress
        train = self.trainer.plan.train
        number = progress.step + 1
        for callback in self.callbacks:
            callback.before_step(number)
        if train.callbacks:  # a user's may have changed the weights at any of its events
            self.checks.seal()
        self.trainer.outlier_limits = progress.outlier_limits(train.outlier_deviations)
        recent_norms = [norm for _, norm in progress.recent]
        step, result = self.monitor.update(self._steps, self.policy.logs_layers(number), recent_norms)
        with self.monitor.stopwatch("data"), self.clock.aside("data"):
            data_error = self._steps.coming_error() if number < train.steps else None
        signal = stop_signal()
        requests = self._own_requests(number, signal, data_error is not None)
        agreed = agree(self.trainer.grid, result.loss, requests, signal, self.checks.votes())
        if agreed.has_bad_memory:
            raise self.checks.memory_fault(number)
        if agreed.requests.save_failed:
            self.checkpoints.finish()
        self.checkpoints.check_lease()
        progress.advance(step.next_position, agreed.loss, result.grad_norm, result.applied)
        self.clock.launch.step = number
        return step, result, agreed, data_error

    def _own_requests(self, step: int, signal: int, data_failed: bool) -> Requests:
        """Return what this rank asks for after a step. Only the main rank's clock and files count."""
        is_main = self.trainer.grid.is_main
        minutes = self.trainer.plan.train.checkpoint_minutes
        now = time.monotonic()
        return Requests(
            save_by_clock=is_main and minutes is not None and now - self.scheduled_at >= 60 * minutes,
            save_to_resume=is_main and now - self.checkpoints.saved_at >= most_unsaved_seconds(),
            data_failed=data_failed,
            stop=signal > 0 or (is_main and stop_file_exists()),
            save_failed=self.checkpoints.has_failed,
            hold_snapshot=not self.snapshots.is_due(step),
            steer=self.steering.has_requests(),
        )

    def _announce_recovery(self) -> None:
        """Tell the callbacks of the fault that has made this launch necessary, if one has."""
        launch = self.clock.launch
        fault, count = self.trainer.grid.world.from_first(lambda: (launch.recovery, self.clock.recoveries))
        for callback in self.callbacks if fault else ():
            callback.after_recovery(self.progress.step, Recovery(count, fault, self.progress.loss))

    def _metrics(self, step: Step, result: StepResult, loss: float) -> dict[str, float]:
        """Return what is logged of the step that has just been taken. A skipped step is always logged."""
        number = self.progress.step
        if not result.applied:
            reason = "its loss or gradient was an outlier" if result.is_finite else "a gradient was not finite"
            log.warning("Skipped step %d: %s", number, reason)
        elif not self.policy.logs(number):
            return {}
        metrics = self.monitor.step_metrics(step, result, loss)
        if result.applied and self.policy.logs_layers(number):
            metrics |= self.monitor.layer_metrics(result)
        if self.trainer.grid.is_main:
            metrics |= self.clock.metrics(self.trainer.plan.train.steps - number)
        return metrics

    def _roll_back_if_due(self) -> bool:
        """Go back to an earlier checkpoint's weights if the policy says so, and return whether it did."""
        if not self.policy.rolls_back(self.progress):
            return False
        given_up = self.progress.steps_given_up
        self.checkpoints.roll_back(self.progress)
        self.clock.launch.given_up += self.progress.steps_given_up - given_up
        for callback in self.callbacks:
            callback.after_rollback(self.progress.step)
        return True

    def _steered(self, requests: Requests) -> Requests:
        """Take up any requests of `manyheads change`, and return the ranks' requests with what those ask for."""
        if not requests.steer:
            return requests
        plan, wanted = self.steering.take(self.trainer.plan, self.progress.step)
        self._follow(plan)
        return requests._replace(save_now=wanted.checkpoint, validate_now=wanted.validation)

    def _follow(self, plan: Config) -> None:
        """Go on with this config, if it is not the run's already."""
        progress = self.progress
        if plan is not self.trainer.plan:
            self._steps.close()  # some steps were built ahead, by the old settings
            self.trainer.follow(plan, progress.step)
            self._steps = Lookahead(self.trainer.steps(progress.step, progress.position))

    def _node_to_leave(self) -> NodeFault | None:
        """Return the fault of a node that lies or stays slow, if a batch script is there to go on without it."""
        return (self.checks.fault or self.monitor.stragglers.fault) if is_supervised() else None

    def _validate_if_due(self, requests: Requests) -> dict[str, float]:
        """Validate if the policy says so, or if that was asked for, and return the scores to log."""
        step = self.progress.step
        is_scheduled = self.policy.validates(step)
        if not (self.validator and (is_scheduled or requests.validate_now)):
            return {}
        with self.monitor.stopwatch("validation"), self.clock.aside("validation"):
            check = partial(self.checks.check_at_rest, step)
            validation, scores = validate(self.validator, step, self.callbacks, check)
        if is_scheduled:  # to ask for one must not change which checkpoint is the best
            self.progress.validations.append(validation)
        return scores

    def _check_has_not_diverged(self, result: StepResult) -> None:
        """Raise if too many steps in a row were skipped, or if the run has ended diverged."""
        progress = self.progress
        if self.policy.has_diverged(progress):
            symptom = "steps were outliers" if result.is_finite else "gradients were not finite"
            raise Diverged(
                f"{symptom} for {progress.skipped_in_a_row} steps in a row (train.max_skipped_steps), "
                f"up to step {progress.step}. {DIVERGENCE_ADVICE}"
            )
        if progress.is_finished(self.policy.config):
            progress.check_has_not_diverged()

    def _save(self, saving: Saving) -> None:
        """Save a checkpoint or take a snapshot, if the policy has decided on one."""
        self.progress.scheduled = saving.is_scheduled
        if saving.is_a_way_back:
            self.progress.newest_saved = self.progress.step
        check = partial(self.checks.check_at_rest, self.progress.step)
        with self.monitor.stopwatch("checkpoint"), self.clock.aside("saving"):
            if self.trainer.plan.train.callbacks and (saving.saves or saving.takes_a_snapshot):
                self.checks.seal()
            if saving.saves:
                self.checkpoints.save(self.progress, not saving.is_last, self._on_save, check)
            elif saving.takes_a_snapshot:
                self.snapshots.take(self.progress, check)
            if saving.is_last:
                self.checkpoints.finish()
        if saving.is_scheduled:
            self.scheduled_at = time.monotonic()
        self.clock.launch.saved = max(self.clock.launch.saved, self.snapshots.step)

    def _on_save(self, step: int, folder: Path) -> None:
        for callback in self.callbacks:
            callback.on_save(step, folder)

    def _end(self) -> None:
        """Note that the launch has ended in good order, with its last step in a checkpoint."""
        plan = self.trainer.plan
        self.snapshots.clear()
        self.clock.launch.has_ended = True
        if self.progress.is_out_of_patience(plan):
            log.info("Stopped early: no better validation %s in %d tries", plan.train.ranks_by, plan.train.patience)


def validate(
    validator: Validator, step: int, callbacks: list[Callback], check: Callable[[], None] = lambda: None
) -> tuple[Validation, dict[str, float]]:
    """Validate, call `check`, tell the callbacks, and return the result and its metrics by tag."""
    with on_out_of_memory(VALIDATION_ADVICE):
        validation, samples = validator.validate(step)
        check()
        scores = validation_metrics(validation)
        for callback in callbacks:
            callback.on_validation(step, scores, samples)
    return validation, scores


def _data_failure(grid: Grid, error: Exception | None, step: int) -> Failure:
    """Return the lowest failing rank's data error. Every rank must call this."""
    first = next(filter(None, grid.world.gather(error)))
    kind = type(first) if isinstance(first, Failure) else Failure
    return kind(f"{first}. Step {step} is saved, and the same command goes on from there")
