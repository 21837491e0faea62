"""The training loop. Every rank runs it."""

import logging
import time
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch

from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.errors import Failure, Stopped, on_out_of_memory
from manyheads.model.costs import parameter_count
from manyheads.parallel.engine import StepResult
from manyheads.parallel.grid import Grid
from manyheads.training.checkpoints import Checkpoints, find_progress
from manyheads.training.learner import Learner, Step
from manyheads.training.reporter import Reporter
from manyheads.training.schedule import learning_rate
from manyheads.training.stopping import listen_for_stop, stop_file_exists, stop_signal
from manyheads.training.trial import try_largest_step
from manyheads.training.validation import Validator, validation_metrics

log = logging.getLogger(__name__)

_MODEL_ADVICE = "for the model: raise parallel.tensor, parallel.pipeline or parallel.zero, or set parallel.offload=true"
_STEP_ADVICE = (
    "in a training step: lower train.micro_batch_tokens or set parallel.activation_checkpointing=true. "
    "Neither changes the result"
)
_VALIDATION_ADVICE = "in validation: lower decode.batch_size or train.valid_beam"


def train(config: Config, grid: Grid, accelerator: Any) -> None:
    """Train from the newest whole checkpoint, or from the start, to the end or until asked to stop."""
    listen_for_stop()
    run = RunFolder(config.run_dir)
    lease = run.lease()
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(lease)
            run.check_can_hold(config)
            run.write_config(config)

        grid.world.from_first(claim)
        progress = find_progress(run, Manifest.of(config.data_dir).fingerprint, grid.world)
        with on_out_of_memory(_MODEL_ADVICE):
            learner = Learner(config, grid)
        _announce(learner, progress)
        checkpoints = Checkpoints(run, lease, learner)
        validator = Validator(learner) if config.data.valid and config.train.validate_every else None
        with on_out_of_memory(_STEP_ADVICE):
            try_largest_step(learner)
        checkpoints.restore(progress)
        if validator:
            with on_out_of_memory(_VALIDATION_ADVICE):
                validator.try_largest_batch()
        if not progress.step:
            checkpoints.try_saving(progress)
        reporter = stack.enter_context(closing(Reporter(run, accelerator, progress.step, config.train.steps)))
        with on_out_of_memory(_STEP_ADVICE):
            _loop(learner, progress, checkpoints, validator, reporter)


def _loop(
    learner: Learner, progress: Progress, checkpoints: Checkpoints, validator: Validator | None, reporter: Reporter
) -> None:
    config, train = learner.config, learner.config.train
    steps = learner.steps(progress.step, progress.position)
    saved_at = time.monotonic()
    while not progress.is_finished(train):
        step = next(steps)
        result = learner.update(step)
        agreed = _agree(learner, result, saved_at)
        progress.step, progress.position = step.number, step.next_position
        progress.skipped_in_a_row = 0 if result.applied else progress.skipped_in_a_row + 1
        reporter.count(step.target_tokens)

        metrics: dict[str, float] = {}
        if _is_due(step, train.log_every) or step.number == train.steps or not result.applied:
            metrics |= _step_metrics(learner, step, result, agreed.loss) | {"speed/tokens_per_second": reporter.speed()}
        if not result.applied:
            log.warning("Skipped step %d: a gradient was not finite", step.number)
        if validator and (_is_due(step, train.validate_every) or step.number == train.steps):
            with on_out_of_memory(_VALIDATION_ADVICE):
                progress.validations.append(validator.validate(step.number))
            metrics |= validation_metrics(progress.validations[-1])
        reporter.report(step.number, metrics)

        if progress.skipped_in_a_row >= train.max_skipped_steps:
            raise Failure(
                f"gradients were not finite for {progress.skipped_in_a_row} steps in a row (train.max_skipped_steps), "
                f"up to step {step.number}. The checkpoints are intact. Try another train.precision, "
                "or a new run with a lower optimizer.lr"
            )
        progress.scheduled = _is_due(step, train.checkpoint_every) or agreed.save_by_clock
        is_among_best = step.number in progress.ranked_steps(train.best_by)[: config.average.best or 1]
        is_healthy = progress.skipped_in_a_row < 2  # a diverged run must not push out its good checkpoints
        if ((progress.scheduled or is_among_best) and is_healthy) or agreed.stop or progress.is_finished(train):
            checkpoints.save(progress)
        if progress.scheduled:
            saved_at = time.monotonic()
        if agreed.stop and not progress.is_finished(train):
            raise Stopped(f"Saved step {step.number} and stopped. The same command goes on from there", agreed.signal)
    if progress.is_out_of_patience(train):
        log.info("Stopped early: no better validation %s in %d tries", train.best_by, train.patience)


class _Agreed(NamedTuple):
    loss: float
    save_by_clock: bool
    stop: bool
    signal: int


def _agree(learner: Learner, result: StepResult, saved_at: float) -> _Agreed:
    """One collective settles all that differs between ranks: their losses, clocks and signals."""
    grid, minutes = learner.grid, learner.config.train.checkpoint_minutes
    is_late = grid.is_main and minutes is not None and time.monotonic() - saved_at >= 60 * minutes
    signal = stop_signal()
    votes = torch.tensor([is_late, grid.is_main and stop_file_exists(), signal > 0, signal], device=grid.device)
    loss, late, stop_file, signalled, signals = grid.world.sum_(torch.cat([result.loss[None], votes])).tolist()
    return _Agreed(loss, late > 0, stop_file + signalled > 0, round(signals / max(signalled, 1)))


def _is_due(step: Step, every: int) -> bool:
    return every > 0 and step.number % every == 0


def _step_metrics(learner: Learner, step: Step, result: StepResult, loss: float) -> dict[str, float]:
    loss_scale = learner.engine.state.loss_scale
    return {
        "train/loss": loss,
        "train/grad_norm": float(result.grad_norm) if result.applied else torch.inf,
        "train/lr": learning_rate(learner.config, step.number),
        "train/tokens": step.target_tokens,
        "train/epoch": step.next_position / learner.manifest.examples,
        "train/skipped": int(not result.applied),
        **({"train/loss_scale": loss_scale["cur_scale"]} if loss_scale else {}),
    }


def _announce(learner: Learner, progress: Progress) -> None:
    config, grid = learner.config, learner.grid
    log.info(
        "Training %s parameters in %s on %s: tensor %d x pipeline %d x data %d, ZeRO %d",
        f"{parameter_count(config.model, learner.manifest.vocab_size):,}",
        learner.precision,
        grid.device.type,
        grid.tensor.size,
        grid.pipeline.size,
        grid.data.size,
        config.parallel.zero,
    )
    if grid.pipeline.size > 1:
        log.info("Pipeline cuts: %s", [layers.start for layers in learner.stages[1:]])
    if progress.step:
        log.info("Resuming from step %d", progress.step)
