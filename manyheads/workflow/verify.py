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
    precision: str
    steps: list[tuple[float, float | None]]  # the loss, and the gradient norm unless the step was skipped


def verify(config: Config, steps: int, job: LocalJob) -> Iterator[str]:
    """Yields the lines of the comparison; raises a failure after them if the two differ."""
    config = with_planned_layout(config, job)
    layout = prepare_and_choose_layout(config, job)
    recomputed = layers_to_recompute(config, layout, job)
    job.once(partial(announce_forecast, config))
    if config.model.attention_dropout:
        log.info("Attention dropout is turned off for this check: its masks depend on the layout")
        config = config.model_copy(update={"model": config.model.model_copy(update={"attention_dropout": 0.0})})
    log.info("Running %d steps on one process", steps)
    expected = _alone(config, steps, job)
    log.info("Running them on tensor %d x pipeline %d x data %d, %s", *layout, config.parallel.summary)
    found = job.on_ranks(partial(_trace, config, recomputed, steps), layout, TRAINING_MODULES)
    try:
        yield from compare(expected, found)
    except _Mismatch as failure:
        if failure.step == 1:  # it is from the same weights, so rounding has had no time to grow
            raise
        log.info("Running them on one process again, with other micro-batches, to see what rounding alone does")
        control = _alone(_with_other_micro_batches(config), steps, job)
        raise Failure(f"{failure}. {_rounding_verdict(expected, control)}") from None


class _Mismatch(Failure):
    def __init__(self, step: int, limits: str) -> None:
        super().__init__(f"the layout differs from one process, first at step {step}; the limits are {limits}")
        self.step = step


def _alone(config: Config, steps: int, job: LocalJob) -> Trace:
    work = partial(_trace, config.model_copy(update={"parallel": ParallelConfig()}), (), steps)
    return job.once(partial(start_local_ranks, work, Layout(), job.timeout, TRAINING_MODULES, not job.ranks))


def _with_other_micro_batches(config: Config) -> Config:
    tokens = min(config.train.micro_batch_tokens, config.train.batch_tokens) // 2
    return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})


def _rounding_verdict(expected: Trace, control: Trace) -> str:
    try:
        list(compare(expected, control))
    except _Mismatch as mismatch:
        return (
            f"One process differs from itself too, first at step {mismatch.step}, when only its micro-batches change. "
            "So this training amplifies rounding, as ReLU does: only a difference well before that step is a fault"
        )
    return "One process with other micro-batches stays within them"


def compare(expected: Trace, found: Trace) -> Iterator[str]:
    tolerances, table, failed = TOLERANCES[expected.precision], [], []
    for step, rows in enumerate(zip(expected.steps, found.steps, strict=True), 1):
        cells: list[float | None] = [step]
        table.append(cells)
        for one, other, tolerance in zip(*rows, tolerances, strict=True):
            difference = None if one is None or other is None else abs(other - one) / max(abs(one), 1e-12)
            cells += [one, other, difference]
            if not (one is other if difference is None else difference <= tolerance):
                failed.append(step)
    titles = ["step", *(cell for title in ("loss", "grad norm") for cell in (title, "on the layout", "difference"))]
    yield tabulate(table, titles, "plain", floatfmt=["", *[".6f", ".6f", ".1e"] * 2], missingval="skipped")
    limits = "{:g} in loss and {:g} in gradient norm".format(*tolerances) + f" (relative, {expected.precision})"
    if failed:
        raise _Mismatch(failed[0], limits)
    if all(norm is None for _, norm in expected.steps):
        raise Failure("every step was skipped for a gradient that was not finite, so none was compared: raise --steps")
    yield f"The layout matches one process to within {limits}."


def _trace(config: Config, recomputed: Collection[int], steps: int, grid: Grid) -> Trace:
    from manyheads.training.loop import callbacks_of
    from manyheads.training.trainer import Trainer
    from manyheads.training.trial import make_ready

    with on_out_of_memory("in verify, where one process holds the whole model: try fewer layers"):
        trainer = Trainer(config, grid, recomputed=recomputed)
        callbacks_of(trainer)  # for their hooks
        make_ready(trainer, Routes(), trainer.start_afresh)
        results = map(trainer.update, islice(trainer.steps(0, 0), steps))
        rows = [(grid.world.sum_(each.loss).item(), each.grad_norm if each.applied else None) for each in results]
    return Trace(trainer.precision, rows)
