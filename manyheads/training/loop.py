"""The training loop. Every rank runs it."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from manyheads.checkpoint.model_folder import fingerprint_at
from manyheads.checkpoint.progress import DIVERGENCE_ADVICE, Progress, Validation
from manyheads.checkpoint.retention import with_a_way_back
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.test_sets import keep_test_sets
from manyheads.config.checks import callback_choices
from manyheads.config.schema import Config
from manyheads.data.loader.prefetch import Lookahead
from manyheads.data.manifest import Manifest
from manyheads.errors import Failure, Stopped, on_out_of_memory
from manyheads.optim.update_rule import trained_share
from manyheads.parallel.engine import StepResult
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.training.agreement import agree
from manyheads.training.callbacks.base import Callback
from manyheads.training.checkpoints import Checkpoints, find_progress
from manyheads.training.frozen import FrozenWeights
from manyheads.training.monitor import Monitor
from manyheads.training.policy import LoopPolicy, Saving
from manyheads.training.stopping import listen_for_stop
from manyheads.training.trainer import Step, Trainer
from manyheads.training.trial import make_ready
from manyheads.training.validation import Validator, validation_metrics

log = logging.getLogger(__name__)

_MODEL_ADVICE = "for the model: raise parallel.tensor, parallel.pipeline or parallel.zero, or set parallel.offload=true"
_STEP_ADVICE = (
    "in a training step: lower train.micro_batch_tokens or set parallel.activation_checkpointing=true. "
    "Neither changes the result"
)
_VALIDATION_ADVICE = "in validation: lower decode.batch_size or train.valid_beam"


def train(config: Config, grid: Grid, recomputed: Collection[int] = ()) -> None:
    """Train from the newest whole checkpoint, or from the start, to the end or until asked to stop."""
    listen_for_stop()
    run = RunFolder(config.run_dir)
    lease = run.lease()
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(lease)
            run.check_can_hold(config)

        grid.world.from_first(claim)
        hosts = grid.on_the_host()
        init_from = config.train.init_from
        start = hosts.from_first(partial(_fingerprint_of_start, init_from))
        frozen = FrozenWeights(config, hosts)
        frozen.repair()
        progress = _starting_progress(config, run, hosts, start)
        grid.world.from_first(lambda: run.write_config(config))
        grid.world.from_first(lambda: keep_test_sets(config))

        with on_out_of_memory(_MODEL_ADVICE):
            trainer = Trainer(config, grid, progress.precision if progress.step else None, recomputed)
        _announce(trainer, progress)
        checkpoints = Checkpoints(run, lease, trainer, frozen.index(progress.step))
        callbacks = callbacks_of(trainer)
        validator = Validator(trainer) if config.data.valid and config.train.validate_every else None

        with on_out_of_memory(_STEP_ADVICE):
            make_ready(trainer, progress.routes, partial(checkpoints.restore, progress))
        if not progress.step and hosts.from_first(partial(_fingerprint_of_start, init_from)) != start:
            raise Failure(f"train.init_from={init_from} changed as it was read. Give the command again")
        if validator:
            with on_out_of_memory(_VALIDATION_ADVICE):
                validator.try_largest_batch()
            validator.warn_of_lost_text()
        if not progress.step:
            checkpoints.try_saving(progress)

        for callback in callbacks:
            callback.on_start(progress.step)
            stack.enter_context(closing(callback))
        if validator and init_from and not progress.step:
            _, scores = _validate(validator, 0, callbacks)  # to compare with: it has no checkpoint, so is not ranked
            for callback in callbacks:
                callback.on_step(0, scores)
        with on_out_of_memory(_STEP_ADVICE), closing(checkpoints):
            monitor = Monitor(trainer, hosts)
            _Loop(trainer, monitor, progress, checkpoints, validator, callbacks, LoopPolicy(config)).run()


def _fingerprint_of_start(init_from: Path | None) -> str | None:
    """Return the fingerprint of the model to start from. It is empty if there is to be none, and None if it is gone."""
    return fingerprint_at(init_from) if init_from else ""


def _starting_progress(config: Config, run: RunFolder, hosts: Group, start: str | None) -> Progress:
    """Return the progress to train on from. `start` is the fingerprint that `train.init_from` has now."""
    progress = find_progress(run, Manifest.of(config.data_dir).fingerprint, hosts)
    if not progress.step:
        progress.start = start or ""
    if not config.train.rollbacks:
        return progress
    has_its_start = start == progress.start
    return hosts.from_first(lambda: with_a_way_back(progress, run, config.train.checkpoint_every, has_its_start))


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Build the config's callbacks, and then the built-in ones."""
    return [choice.build(trainer) for choice in callback_choices(trainer.config)]


@dataclass
class _Loop:
    """The loop itself, which takes the steps, and does after each what the policy decides."""

    trainer: Trainer
    monitor: Monitor
    progress: Progress
    checkpoints: Checkpoints
    validator: Validator | None
    callbacks: list[Callback]
    policy: LoopPolicy
    scheduled_at: float = field(default_factory=time.monotonic)  # when the last scheduled checkpoint was saved

    def run(self) -> None:
        """Train to the end. A request to stop raises `Stopped`, once the step is saved."""
        config = self.policy.config
        progress = self.progress
        steps = Lookahead(self.trainer.steps(progress.step, progress.position))
        while not progress.is_finished(config):
            number = progress.step + 1
            for callback in self.callbacks:
                callback.before_step(number)
            self.trainer.outlier_limits = progress.outlier_limits(config.train.outlier_deviations)
            step, result = self.monitor.update(steps, self.policy.logs_layers(number))
            with self.monitor.stopwatch("data"):
                data_error = steps.coming_error() if number < config.train.steps else None
            agreed = agree(self.trainer, result, self.scheduled_at, self.checkpoints, data_error is not None)
            if agreed.save_failed:
                self.checkpoints.finish()
            self.checkpoints.check_lease()
            progress.advance(step.next_position, agreed.loss, result.grad_norm, result.applied)

            metrics = self._metrics(step, result, agreed.loss)
            for callback in self.callbacks:
                callback.after_update(number)
            has_rolled_back = self._roll_back_if_due()
            metrics |= self._validate_if_due()
            for callback in self.callbacks:
                callback.on_step(number, metrics)
            self._check_has_not_diverged(result)
            self._save(self.policy.saving(progress, agreed.requests, has_rolled_back))

            if agreed.requests.data_failed and not progress.is_finished(config):
                raise _data_failure(self.trainer.grid, data_error, number)
            if agreed.requests.stop and not progress.is_finished(config):
                raise Stopped(f"Saved step {number} and stopped. The same command goes on from there", agreed.signal)
        if progress.is_out_of_patience(config):
            log.info("Stopped early: no better validation %s in %d tries", config.train.ranks_by, config.train.patience)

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
        return metrics

    def _roll_back_if_due(self) -> bool:
        """Go back to an earlier checkpoint's weights if the policy says so, and return whether it did."""
        if not self.policy.rolls_back(self.progress):
            return False
        self.checkpoints.roll_back(self.progress)
        for callback in self.callbacks:
            callback.after_rollback(self.progress.step)
        return True

    def _validate_if_due(self) -> dict[str, float]:
        """Validate if the policy says so, and return the scores to log."""
        if not (self.validator and self.policy.validates(self.progress.step)):
            return {}
        with self.monitor.stopwatch("validation"):
            validation, scores = _validate(self.validator, self.progress.step, self.callbacks)
        self.progress.validations.append(validation)
        return scores

    def _check_has_not_diverged(self, result: StepResult) -> None:
        """Raise a `Failure` if too many steps in a row were skipped, or if the run has ended diverged."""
        progress = self.progress
        if self.policy.has_diverged(progress):
            symptom = "steps were outliers" if result.is_finite else "gradients were not finite"
            raise Failure(
                f"{symptom} for {progress.skipped_in_a_row} steps in a row (train.max_skipped_steps), "
                f"up to step {progress.step}. {DIVERGENCE_ADVICE}"
            )
        if progress.is_finished(self.policy.config):
            progress.check_has_not_diverged()

    def _save(self, saving: Saving) -> None:
        """Save a checkpoint, if the policy has decided on one."""
        self.progress.scheduled = saving.is_scheduled
        if saving.is_a_way_back:
            self.progress.newest_saved = self.progress.step
        if saving.saves:
            with self.monitor.stopwatch("checkpoint"):
                self.checkpoints.save(self.progress, in_background=not saving.is_last, then=self._on_save)
        if saving.is_last:
            self.checkpoints.finish()
        if saving.is_scheduled:
            self.scheduled_at = time.monotonic()

    def _on_save(self, step: int, folder: Path) -> None:
        for callback in self.callbacks:
            callback.on_save(step, folder)


def _validate(validator: Validator, step: int, callbacks: list[Callback]) -> tuple[Validation, dict[str, float]]:
    """Validate, tell the callbacks, and return the result and its metrics by tag."""
    with on_out_of_memory(_VALIDATION_ADVICE):
        validation, samples = validator.validate(step)
        scores = validation_metrics(validation)
        for callback in callbacks:
            callback.on_validation(step, scores, samples)
    return validation, scores


def _data_failure(grid: Grid, error: Exception | None, step: int) -> Failure:
    """Return the lowest failing rank's data error. Every rank must call this."""
    first = next(filter(None, grid.world.gather(error)))
    kind = type(first) if isinstance(first, Failure) else Failure
    return kind(f"{first}. Step {step} is saved, and the same command goes on from there")


def _announce(trainer: Trainer, progress: Progress) -> None:
    """Log the model's size, its layout, and the step that training resumes from, if any."""
    config = trainer.config
    grid = trainer.grid
    log.info(
        "Training %s parameters in %s on %s: tensor %d x pipeline %d x data %d, %s",
        f"{trainer.description.parameter_count():,}",
        trainer.precision,
        grid.device.type,
        grid.tensor.size,
        grid.pipeline.size,
        grid.data.size,
        config.parallel.summary,
    )
    share = trained_share(config.train, trainer.description.placements)
    if share < 1:
        log.info("%.3g%% of them learn, and the rest are frozen", 100 * share)
    if config.parallel.activation_gib and trainer.recomputed:
        log.info("Recomputing the layers %s, to keep within parallel.activation_gib", list(trainer.recomputed))
    if grid.pipeline.size > 1:
        log.info("Stage boundaries (parallel.cuts): %s", [layers.start for layers in trainer.stages[1:]])
    if progress.step:
        log.info("Resuming from step %d", progress.step)
