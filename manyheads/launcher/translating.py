"""The `translate` and `evaluate` commands, in this process or over ranks."""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from shutil import copyfileobj
from typing import BinaryIO

import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import Config, DecodeConfig
from manyheads.data.formats.text import lines_as_they_come, read_lines
from manyheads.data.tokenizer import Tokenizer
from manyheads.errors import UserError, on_out_of_memory
from manyheads.evaluation.evaluate import Evaluation
from manyheads.evaluation.loading import load_for_inference
from manyheads.evaluation.translator import Translation, translate_lines
from manyheads.files import atomic_file
from manyheads.launcher.job import LocalJob
from manyheads.launcher.layout import Layout, split_problems
from manyheads.launcher.machine import gpu_count, has_cuda, reuse_freed_memory
from manyheads.launcher.rank import Result
from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)

_BATCHES_READ_AHEAD = 32  # sorted by length together


@dataclass(frozen=True)
class Spread:
    """How to decode: the ranks that share one model, the count of such models, and the number format."""

    tensor: int = 1
    pipeline: int = 1
    data: int | None = None
    precision: str = "auto"

    def run(self, work: Callable[[Grid], Result], model: ModelFolder, job: LocalJob) -> Result:
        data = self.data or max((job.ranks or 1) // (self.tensor * self.pipeline), 1)
        layout, gpus = Layout(self.tensor, self.pipeline, data), gpu_count()
        problems = [problem.replace("parallel.", "--") for problem in split_problems(model.card.model, layout)]
        if layout.ranks != (job.ranks or min(layout.ranks, gpus or layout.ranks)):
            problems.append(
                f"--tensor x --pipeline x --data is {layout.ranks} ranks, but there are {job.ranks or gpus}"
            )
        if problems:
            raise UserError("; ".join(problems))
        if layout.ranks > 1 or job.ranks:
            return job.on_ranks(partial(_with_advice, work), layout)
        reuse_freed_memory()
        return _with_advice(work, Grid(torch.device("cuda" if has_cuda() else "cpu")))


def _with_advice(work: Callable[[Grid], Result], grid: Grid) -> Result:
    with on_out_of_memory("in decoding: lower the batch size, or split the model with --tensor or --pipeline"):
        return work(grid)


@dataclass(frozen=True)
class TranslateFile:
    model: ModelFolder
    decode: DecodeConfig
    spread: Spread
    n_best: int | None
    input: Path | None
    output: Path | None

    def run(self, job: LocalJob) -> None:
        spread = self.spread
        if self.input or job.ranks or spread.tensor * spread.pipeline * (spread.data or 1) == 1:
            return spread.run(self._on_rank, self.model, job)
        with tempfile.NamedTemporaryFile(prefix="standard-input-") as copy:  # ranks started here cannot read ours
            copyfileobj(sys.stdin.buffer, copy)
            copy.flush()
            return replace(self, input=Path(copy.name)).run(job)

    def _on_rank(self, grid: Grid) -> None:
        inference = load_for_inference(self.model, grid, self.spread.precision)
        tokenizer = Tokenizer(self.model.tokenizer_file)
        lines = (
            read_lines(self.input)
            if self.input
            else chain.from_iterable(lines_as_they_come(sys.stdin.buffer, "standard input"))
        )
        typed = not self.input and sys.stdin.isatty()
        size = 1 if typed else self.decode.batch_size * grid.data.size * _BATCHES_READ_AHEAD
        with ExitStack() as stack:
            output = self._open_output(stack) if grid.is_main else None
            done = 0
            while chunk := grid.world.from_first(lambda: list(islice(lines, size))):
                results = translate_lines(inference, tokenizer, chunk, self.decode, self.n_best or 1, done + 1)
                if output:
                    output.write("".join(self._format(results, done + 1)).encode())
                    output.flush()
                done += len(chunk)

    def _open_output(self, stack: ExitStack) -> BinaryIO:
        if self.output is None:
            return sys.stdout.buffer
        is_open_already = self.output.parent in (Path("/dev"), Path("/dev/fd"))  # such as /dev/stdout
        if is_open_already or (self.output.exists() and not self.output.is_file()):
            return stack.enter_context(self.output.open("ab"))
        if not self.output.resolve().parent.is_dir():
            raise UserError(f"cannot write {self.output}: there is no folder {self.output.parent}")
        return stack.enter_context(stack.enter_context(atomic_file(self.output.resolve())).open("wb"))

    def _format(self, results: list[list[Translation]], first_line: int) -> Iterator[str]:
        for line, translations in enumerate(results, first_line):
            for text, score in translations:
                yield f"{line}\t{score:.4f}\t{text}\n" if self.n_best else f"{text}\n"


def evaluate(config: Config, spread: Spread, job: LocalJob, redo: bool = True) -> tuple[Evaluation, dict[str, dict]]:
    from manyheads.training.final_scores import write_scores

    evaluation = job.once(partial(Evaluation.of, config))
    if redo or not (scores := job.once(evaluation.saved_scores)):
        log.info("Translating %s with %s", ", ".join(evaluation.test_sets), evaluation.model.path)
        translations = spread.run(partial(_translate_test_sets, evaluation, spread.precision), evaluation.model, job)
        scores = job.once(partial(evaluation.record, translations))
        job.once(partial(write_scores, config, scores, evaluation.model.card.trained_to))
    return evaluation, scores


def _translate_test_sets(evaluation: Evaluation, precision: str, grid: Grid) -> dict[str, list[str]]:
    inference = load_for_inference(evaluation.model, grid, precision)
    tokenizer, decode = Tokenizer(evaluation.model.tokenizer_file), evaluation.config.decode
    return {
        name: [best.text for (best,) in translate_lines(inference, tokenizer, test_set.sources, decode)]
        for name, test_set in evaluation.test_sets.items()
    }
