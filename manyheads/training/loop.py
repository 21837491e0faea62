"""The training loop. Every rank runs it."""

import logging
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from manyheads.backends.arrays import to_device
from manyheads.checkpoint.model_folder import fingerprint_at
from manyheads.checkpoint.progress import DIVERGENCE_ADVICE, Progress, Validation
from manyheads.checkpoint.retention import with_a_way_back
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.test_sets import keep_test_sets
from manyheads.config.choice import CallbackChoice
from manyheads.config.schema import Config
from manyheads.config.seams import CALLBACKS
from manyheads.data.loader.prefetch import Lookahead
from manyheads.data.manifest import Manifest
from manyheads.errors import Failure, Stopped, on_out_of_memory
from manyheads.optim.update_rule import trained_share
from manyheads.parallel.engine import StepResult
from manyheads.parallel.grid import Grid
from manyheads.training.callbacks.base import Callback
from manyheads.training.checkpoints import Checkpoints, find_progress
from manyheads.training.frozen import FrozenWeights
from manyheads.training.monitor import Monitor
from manyheads.training.stopping import listen_for_stop, most_unsaved_seconds, stop_file_exists, stop_signal
from manyheads.training.trainer import Trainer
from manyheads.training.trial import make_ready
from manyheads.training.validation import Validator, validation_metrics

log = logging.getLogger(__name__)

_MODEL_ADVICE = "for the model: raise parallel.tensor, parallel.pipeline or parallel.zero, or set parallel.offload=true"
_STEP_ADVICE = (
    "in a training step: lower train.micro_batch_tokens or set parallel.activation_checkpointing=true. "
    "Neither changes the result"
)
_VALIDATION_ADVICE = "in validation: lower decode.batch_size or train.valid_beam"


def train(config: Config, grid: Grid) -> None:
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
        start = hosts.from_first(partial(_fingerprint_of_start, config))
        frozen = FrozenWeights(config, hosts)
        frozen.repair()
        progress = find_progress(run, Manifest.of(config.data_dir).fingerprint, hosts)
        if not progress.step:
            progress.start = start or ""
        if config.train.rollbacks:
            progress = hosts.from_first(lambda: with_a_way_back(progress, run, config, start == progress.start))
        grid.world.from_first(lambda: run.write_config(config))
        grid.world.from_first(lambda: keep_test_sets(config))
        with on_out_of_memory(_MODEL_ADVICE):
            trainer = Trainer(config, grid, progress.precision if progress.step else None)
        _announce(trainer, progress)
        checkpoints, callbacks = Checkpoints(run, lease, trainer, frozen.index(progress.step)), callbacks_of(trainer)
        validator = Validator(trainer) if config.data.valid and config.train.validate_every else None
        with on_out_of_memory(_STEP_ADVICE):
            make_ready(trainer, progress.routes, partial(checkpoints.restore, progress))
        if not progress.step and hosts.from_first(partial(_fingerprint_of_start, config)) != start:
            raise Failure(f"train.init_from={config.train.init_from} changed as it was read. Give the command again")
        if validator:
            with on_out_of_memory(_VALIDATION_ADVICE):
                validator.try_largest_batch()
            validator.warn_of_lost_text()
        if not progress.step:
            checkpoints.try_saving(progress)
        for callback in callbacks:
            callback.on_start(progress.step)
            stack.enter_context(closing(callback))
        if validator and config.train.init_from and not progress.step:
            _, scores = _validate(validator, 0, callbacks)  # to compare with: it has no checkpoint, so is not ranked
            for callback in callbacks:
                callback.on_step(0, scores)
        with on_out_of_memory(_STEP_ADVICE), closing(checkpoints):
            _loop(trainer, Monitor(trainer, hosts), progress, checkpoints, validator, callbacks)


def _fingerprint_of_start(config: Config) -> str | None:
    """It is empty for a run that starts from nothing, and None if its model is gone."""
    return fingerprint_at(config.train.init_from) if config.train.init_from else ""


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The built-in ones always run. They come last, to log what the config's have added."""
    given = [choice for choice in trainer.config.train.callbacks if choice.name not in CALLBACKS.built_in]
    return [choice.build(trainer) for choice in (*given, *(CallbackChoice(name=name) for name in CALLBACKS.built_in))]


def _loop(
    trainer: Trainer,
    monitor: Monitor,
    progress: Progress,
    checkpoints: Checkpoints,
    validator: Validator | None,
    callbacks: list[Callback],
) -> None:
    def on_save(step: int, folder: Path) -> None:
        for callback in callbacks:
            callback.on_save(step, folder)

    config, train = trainer.config, trainer.config.train
    steps = Lookahead(trainer.steps(progress.step, progress.position))
    scheduled_at = time.monotonic()
    while not progress.is_finished(config):
        number = progress.step + 1
        by_layer = _is_due(number, train.layer_norms_every)
        is_logged = _is_due(number, train.log_every) or by_layer or number == train.steps
        for callback in callbacks:
            callback.before_step(number)
        trainer.outlier_limits = progress.outlier_limits(train.outlier_deviations)
        step, result = monitor.update(steps, by_layer)
        with monitor.stopwatch("data"):
            data_error = steps.coming_error() if number < train.steps else None
        agreed = _agree(trainer, result, scheduled_at, checkpoints, data_error is not None)
        if agreed.save_failed:
            checkpoints.finish()
        checkpoints.check_lease()
        progress.advance(step.next_position, agreed.loss, result.grad_norm, result.applied)

        metrics = monitor.step_metrics(step, result, agreed.loss) if is_logged or not result.applied else {}
        if not result.applied:
            reason = "its loss or gradient was an outlier" if result.is_finite else "a gradient was not finite"
            log.warning("Skipped step %d: %s", number, reason)
        elif by_layer:
            metrics |= monitor.layer_metrics(result)
        for callback in callbacks:
            callback.after_update(number)
        rolls_back = progress.skipped_in_a_row >= train.max_skipped_steps and len(progress.rollbacks) < train.rollbacks
        if rolls_back:
            checkpoints.roll_back(progress)
            for callback in callbacks:
                callback.after_rollback(number)
        if validator and (_is_due(number, train.validate_every) or number == train.steps):
            with monitor.stopwatch("validation"):
                validation, scores = _validate(validator, number, callbacks)
            progress.validations.append(validation)
            metrics |= scores
        for callback in callbacks:
            callback.on_step(number, metrics)
        if progress.skipped_in_a_row >= train.max_skipped_steps:
            raise Failure(
                f"{'steps were outliers' if result.is_finite else 'gradients were not finite'} for "
                f"{progress.skipped_in_a_row} steps in a row (train.max_skipped_steps), up to step {number}. "
                f"{DIVERGENCE_ADVICE}"
            )
        if is_finished := progress.is_finished(config):
            progress.check_has_not_diverged()
        progress.scheduled = _is_due(number, train.checkpoint_every) or agreed.save_by_clock
        is_among_best = number in progress.ranked_steps(config)[: config.average.best or 1]
        is_healthy = progress.skipped_in_a_row < 2  # a diverged run must not push out its good checkpoints
        is_last = agreed.stop or agreed.data_failed or is_finished
        if is_healthy and _is_due(number, train.checkpoint_every):
            progress.newest_saved = number
        if ((progress.scheduled or is_among_best or agreed.save_to_resume) and is_healthy) or is_last or rolls_back:
            with monitor.stopwatch("checkpoint"):
                checkpoints.save(progress, in_background=not is_last, then=on_save)
        if is_last:
            checkpoints.finish()
        if progress.scheduled:
            scheduled_at = time.monotonic()
        if agreed.data_failed and not is_finished:
            raise _data_failure(trainer.grid, data_error, number)
        if agreed.stop and not is_finished:
            raise Stopped(f"Saved step {number} and stopped. The same command goes on from there", agreed.signal)
    if progress.is_out_of_patience(config):
        log.info("Stopped early: no better validation %s in %d tries", train.ranks_by, train.patience)


def _validate(validator: Validator, step: int, callbacks: list[Callback]) -> tuple[Validation, dict[str, float]]:
    with on_out_of_memory(_VALIDATION_ADVICE):
        validation, samples = validator.validate(step)
        scores = validation_metrics(validation)
        for callback in callbacks:
            callback.on_validation(step, scores, samples)
    return validation, scores


class _Agreed(NamedTuple):
    loss: float
    save_by_clock: bool
    save_to_resume: bool
    save_failed: bool
    data_failed: bool
    stop: bool
    signal: int


def _agree(
    trainer: Trainer, result: StepResult, scheduled_at: float, checkpoints: Checkpoints, data_failed: bool
) -> _Agreed:
    """One collective settles all that differs between ranks: their losses, clocks, saves, data and signals."""
    grid, minutes = trainer.grid, trainer.config.train.checkpoint_minutes
    is_late = grid.is_main and minutes is not None and time.monotonic() - scheduled_at >= 60 * minutes
    is_unsaved = grid.is_main and time.monotonic() - checkpoints.saved_at >= most_unsaved_seconds()
    signal = stop_signal()
    votes = [
        is_late,
        is_unsaved,
        checkpoints.has_failed,
        data_failed,
        grid.is_main and stop_file_exists(),
        signal > 0,
        signal,
    ]
    together = torch.cat([result.loss[None], to_device(np.array(votes, np.float32), grid.device)])
    loss, *facts, stop_file, signalled, signals = grid.world.sum_(together).tolist()
    return _Agreed._make([loss, *map(bool, [*facts, stop_file + signalled]), round(signals / max(signalled, 1))])


def _data_failure(grid: Grid, error: Exception | None, step: int) -> Failure:
    """The first rank's that has one, on every rank."""
    first = next(filter(None, grid.world.gather(error)))
    kind = type(first) if isinstance(first, Failure) else Failure
    return kind(f"{first}. Step {step} is saved, and the same command goes on from there")


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _announce(trainer: Trainer, progress: Progress) -> None:
    config, grid = trainer.config, trainer.grid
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
    if (share := trained_share(config.train, trainer.description.placements)) < 1:
        log.info("%.3g%% of them learn, and the rest are frozen", 100 * share)
    if config.parallel.recomputed:
        log.info("Recomputing the layers %s, to keep within parallel.activation_gib", list(config.parallel.recomputed))
    if grid.pipeline.size > 1:
        log.info("Stage boundaries (parallel.cuts): %s", [layers.start for layers in trainer.stages[1:]])
    if progress.step:
        log.info("Resuming from step %d", progress.step)
