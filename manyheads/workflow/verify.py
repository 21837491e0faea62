"""A few steps on a layout and on one process, side by side."""

import logging
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from tabulate import tabulate

from manyheads.checkpoint.progress import Routes
from manyheads.config.parallel import ParallelConfig
from manyheads.config.schema import Config
from manyheads.errors import Failure, on_out_of_memory
from manyheads.parallel.grid import Grid
from manyheads.planner.forecast import announce_forecast
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout
from manyheads.ranks.local_ranks import start_local_ranks
from manyheads.workflow.model_work import do_pending
from manyheads.workflow.stages import (
    TRAINING_MODULES,
    layers_to_recompute,
    prepare_and_choose_layout,
    with_planned_layout,
)

log = logging.getLogger(__name__)

# The most that the loss and the gradient norm may differ, relatively.
TOLERANCES = {"fp32": (1e-4, 1e-3), "fp16": (2e-3, 2e-2), "bf16": (1e-2, 5e-2)}


class Trace(NamedTuple):
    """What a few steps of training gave, and the precision that they ran in."""

    precision: str
    steps: list[tuple[float, float | None]]  # the loss, and the gradient norm unless the step was skipped


def verify(config: Config, steps: int, job: LocalJob) -> Iterator[str]:
    """Train a few steps on one process and on the config's layout, and yield the lines of their comparison.

    If the two differ, a `Failure` is raised after the lines.
    """
    do_pending(config, job)
    config = with_planned_layout(config, job)
    layout = prepare_and_choose_layout(config, job)
    recomputed = layers_to_recompute(config, layout, job)
    job.once(partial(announce_forecast, config))
    if config.model.attention_dropout:
        log.info("Attention dropout is turned off for this check: its masks depend on the layout")
        config = config.model_copy(update={"model": config.model.model_copy(update={"attention_dropout": 0.0})})
    log.info("Running %d steps on one process", steps)
    expected = _alone(config, steps, job)
    log.info("Running them on tensor %d x pipeline %d x data %d, %s", *layout[:3], config.parallel.summary)
    actual = job.on_ranks(partial(_trace, config, recomputed, steps), layout, TRAINING_MODULES)
    try:
        yield from compare(expected, actual)
    except _Mismatch as failure:
        if failure.step == 1:  # it is from the same weights, so rounding has had no time to grow
            raise
        log.info("Running them on one process again, with other micro-batches, to see what rounding alone does")
        control = _alone(_with_other_micro_batches(config), steps, job)
        raise Failure(f"{failure}. {_rounding_verdict(expected, control)}") from None


class _Mismatch(Failure):
    """The failure of two traces to agree, with the first step at which they differ."""

    def __init__(self, step: int, limits: str) -> None:
        super().__init__(f"the layout differs from one process, first at step {step}; the limits are {limits}")
        self.step = step


def _alone(config: Config, steps: int, job: LocalJob) -> Trace:
    """Return the trace of these steps on one process, without any parallelism."""
    work = partial(_trace, config.model_copy(update={"parallel": ParallelConfig()}), (), steps)
    return job.once(partial(start_local_ranks, work, Layout(), job.timeout, TRAINING_MODULES, not job.ranks))


def _with_other_micro_batches(config: Config) -> Config:
    """Return the config with micro-batches of half the size, which changes only the rounding."""
    tokens = min(config.train.micro_batch_tokens, config.train.batch_tokens) // 2
    return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})


def _rounding_verdict(expected: Trace, control: Trace) -> str:
    """Return a sentence on whether rounding alone makes one process differ from itself beyond the limits."""
    try:
        list(compare(expected, control))
    except _Mismatch as mismatch:
        return (
            f"One process differs from itself too, first at step {mismatch.step}, when only its micro-batches change. "
            "So this training amplifies rounding, as ReLU does: only a difference well before that step is a fault"
        )
    return "One process with other micro-batches stays within them"


def compare(expected: Trace, actual: Trace) -> Iterator[str]:
    """Yield a table of the two traces, and then a line that says they match. If they do not, raise a `Failure`."""
    tolerances = TOLERANCES[expected.precision]
    table = []
    failed_steps = []
    for step, (expected_row, actual_row) in enumerate(zip(expected.steps, actual.steps, strict=True), 1):
        cells: list[float | None] = [step]
        for one, other, tolerance in zip(expected_row, actual_row, tolerances, strict=True):
            if one is None or other is None:
                difference = None
                agrees = one is None and other is None
            else:
                difference = abs(other - one) / max(abs(one), 1e-12)
                agrees = difference <= tolerance
            cells += [one, other, difference]
            if not agrees:
                failed_steps.append(step)
        table.append(cells)
    titles = ["step", "loss", "on the layout", "difference", "grad norm", "on the layout", "difference"]
    formats = ["", ".6f", ".6f", ".1e", ".6f", ".6f", ".1e"]
    yield tabulate(table, titles, "plain", floatfmt=formats, missingval="skipped")
    loss_limit, norm_limit = tolerances
    limits = f"{loss_limit:g} in loss and {norm_limit:g} in gradient norm (relative, {expected.precision})"
    if failed_steps:
        raise _Mismatch(failed_steps[0], limits)
    if all(norm is None for _, norm in expected.steps):
        raise Failure("every step was skipped for a gradient that was not finite, so none was compared: raise --steps")
    yield f"The layout matches one process to within {limits}."


def _trace(config: Config, recomputed: Collection[int], steps: int, grid: Grid) -> Trace:
    """Train the run's first steps on this rank, without saving, and return their losses and gradient norms."""
    from manyheads.training.start import callbacks_of
    from manyheads.training.trainer import Trainer
    from manyheads.training.trial import make_ready

    with on_out_of_memory("in verify, where one process holds the whole model: try fewer layers"):
        trainer = Trainer(config, grid, recomputed=recomputed)
        callbacks_of(trainer)  # for their hooks
        make_ready(trainer, Routes(), trainer.start_afresh)
        rows = []
        for result in map(trainer.update, islice(trainer.steps(0, 0), steps)):
            loss = grid.world.sum_(result.loss).item()
            rows.append((loss, result.grad_norm if result.applied else None))
    return Trace(trainer.precision, rows)
