"""Decoding in this process or over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from manyheads.backends.choice import choose_backend, core_count, gpu_count
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.errors import UserError, on_out_of_memory
from manyheads.memory import free_memory
from manyheads.model.description import describe
from manyheads.parallel.grid import Grid
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import Layout, local_problems, split_problems
from manyheads.ranks.machine import reuse_freed_memory
from manyheads.ranks.rank import Result

_FEWEST_BYTES_A_CORE = 16 << 10


@dataclass(frozen=True)
class InferenceLayout:
    """How to decode: the ranks that share one model, the count of such models, and the number format."""

    tensor: int = 1
    pipeline: int = 1
    data: int | None = None
    precision: str = "auto"
    is_apart: bool = False  # even one rank is a process of its own

    def for_size(self, text_bytes: int, models: Sequence[ModelFolder], job: LocalJob) -> "InferenceLayout":
        """Return this layout with as many copies of the model as suit an input of this size, unless that is set.

        On a CPU, a rank for each core beats threads, if there is text enough for each and the copies fit in memory.
        """
        if self.data or job.ranks:
            return self
        ranks_a_copy = self.tensor * self.pipeline
        if gpus := gpu_count():
            return replace(self, data=max(gpus // ranks_a_copy, 1)) if self.is_apart else self
        weight_bytes = sum(4 * describe(model.card.model, model.card.vocab_size).parameter_count() for model in models)
        by_cores = core_count() // ranks_a_copy
        by_text = text_bytes // _FEWEST_BYTES_A_CORE
        by_memory = free_memory() // (2 * weight_bytes + (1 << 30))
        return replace(self, data=max(min(by_cores, by_text, by_memory), 1))

    def run(self, work: Callable[[Grid], Result], models: Sequence[ModelFolder], job: LocalJob) -> Result:
        """Call `work` on every rank of this layout, and return its result. A single rank is usually this process.

        A layout that does not suit the models or the machine is refused first.
        """
        data = self.data or max((job.ranks or 1) // (self.tensor * self.pipeline), 1)
        layout = Layout(self.tensor, self.pipeline, data)
        _check_layout(layout, models, job)
        if layout.ranks > 1 or job.ranks or self.is_apart:
            return job.on_ranks(partial(_with_advice, work), layout)
        reuse_freed_memory()
        return _with_advice(work, Grid(choose_backend()))


def _check_layout(layout: Layout, models: Sequence[ModelFolder], job: LocalJob) -> None:
    """Refuse a layout that cannot split these models, or for which the job or the machine has not the ranks."""
    gpus = gpu_count()
    problems = [
        text.replace("parallel.", "--") for model in models for text in split_problems(model.card.model, layout)
    ]
    available = job.ranks or min(layout.ranks, gpus or layout.ranks)
    if layout.ranks != available:
        problems.append(f"--tensor x --pipeline x --data is {layout.ranks} ranks, but there are {job.ranks or gpus}")
    elif not job.ranks:
        problems += local_problems(layout)
    if problems:
        raise UserError("; ".join(problems))


def _with_advice(work: Callable[[Grid], Result], grid: Grid) -> Result:
    """Return `work(grid)`. If it runs out of memory, tell the user what to change."""
    with on_out_of_memory("in decoding: lower the batch size, or split the model with --tensor or --pipeline"):
        return work(grid)
