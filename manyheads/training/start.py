"""All that a rank does before its first step: claiming the run, finding its state, and building what the loop needs."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from manyheads.checkpoint.model_folder import fingerprint_at
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.retention import with_a_way_back
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.test_sets import keep_test_sets
from manyheads.config.checks import callback_choices
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.errors import Failure, on_out_of_memory
from manyheads.lease import Lease
from manyheads.optim.update_rule import trained_share
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import keep_flight_records_in
from manyheads.training.callbacks.base import Callback
from manyheads.training.checkpoint_writer import CheckpointWriter
from manyheads.training.checkpoints import Checkpoints, find_progress
from manyheads.training.frozen import FrozenWeights
from manyheads.training.hardware_checks import steps_for
from manyheads.training.launch_clock import LaunchClock
from manyheads.training.loop import VALIDATION_ADVICE, Loop, validate
from manyheads.training.monitor import Monitor
from manyheads.training.pace import Pace
from manyheads.training.rescue import rescue
from manyheads.training.snapshots import Snapshots
from manyheads.training.steering import Steering, record_config
from manyheads.training.stopping import listen_for_stop
from manyheads.training.supervision import snapshots_folder
from manyheads.training.trainer import Trainer
from manyheads.training.trial import make_ready
from manyheads.training.validation import Validator

log = logging.getLogger(__name__)

_MODEL_ADVICE = "for the model: raise parallel.tensor, parallel.pipeline or parallel.zero, or set parallel.offload=true"
_STEP_ADVICE = (
    "in a training step: lower train.micro_batch_tokens or set parallel.activation_checkpointing=true. "
    "Neither changes the result"
)


def train(config: Config, grid: Grid, recomputed: Collection[int] = ()) -> None:
    """Train from the newest whole state, or from the start, to the end or until asked to stop."""
    listen_for_stop()
    run = RunFolder(config.run_dir)
    launch = grid.world.from_first(lambda: str(time.time_ns()))
    keep_flight_records_in(run / "logs" / "flight-records" / launch)
    with ExitStack() as stack:
        hosts = grid.on_the_host()
        lease, frozen = claim(config, hosts, stack)
        init_from = config.train.init_from
        start = hosts.from_first(partial(_fingerprint_of_start, init_from))
        progress = _starting_progress(config, run, hosts, start)
        grid.world.from_first(lambda: record_config(config))
        grid.world.from_first(lambda: keep_test_sets(config))
        clock = stack.enter_context(closing(LaunchClock(run.path, grid, launch, progress.step)))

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
            with on_out_of_memory(VALIDATION_ADVICE):
                validator.try_largest_batch()
            validator.warn_of_lost_text()
        if not progress.step:
            checkpoints.try_saving(progress)

        for callback in callbacks:
            callback.on_start(progress.step)
            stack.enter_context(closing(callback))
        if validator and init_from and not progress.step:
            _, scores = validate(validator, 0, callbacks)  # to compare with: it has no checkpoint, so is not ranked
            for callback in callbacks:
                callback.on_step(0, scores)
        with on_out_of_memory(_STEP_ADVICE), closing(checkpoints):
            checks = steps_for(trainer)
            Loop(
                trainer=trainer,
                checks=checks,
                monitor=Monitor(trainer, hosts, checks),
                clock=clock,
                progress=progress,
                checkpoints=checkpoints,
                snapshots=Snapshots(trainer, checkpoints, snapshots_folder(), launch, progress.step),
                steering=Steering(run.path, hosts, can_validate=validator is not None),
                pace=Pace(hosts, trainer.plan, progress.step),
                validator=validator,
                callbacks=callbacks,
            ).run()


def claim(config: Config, hosts: Group, stack: ExitStack) -> tuple[Lease, FrozenWeights]:
    """Take the run's folder until the stack closes, and bring it up to date with what the nodes have kept."""
    run = RunFolder(config.run_dir)
    lease = run.lease()

    def take() -> None:
        stack.enter_context(lease)
        run.check_can_hold(config)

    def writer() -> CheckpointWriter:
        return CheckpointWriter(config, lease, hosts, frozen.index(hosts.from_first(run.last_step)))

    hosts.from_first(take)
    frozen = FrozenWeights(config, hosts)
    frozen.repair()
    if folder := snapshots_folder():
        rescue(config, folder, hosts, writer)
    return lease, frozen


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
        relief = "Offloading" if config.parallel.activation_offload else "Recomputing"
        log.info("%s the layers %s, to keep within parallel.activation_gib", relief, list(trainer.recomputed))
    if grid.pipeline.size > 1:
        log.info("Stage boundaries (parallel.cuts): %s", [layers.start for layers in trainer.stages[1:]])
    if progress.step:
        log.info("Resuming from step %d", progress.step)
