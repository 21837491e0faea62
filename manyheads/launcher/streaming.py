"""The commands that answer lines: a chunk of input at a time, each answered before more is awaited."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, Queue
from typing import Any, Self

from manyheads.checkpoint.model_folder import Languages, ModelFolder
from manyheads.config.corpora import Reading
from manyheads.config.reading import validate
from manyheads.config.schema import DataConfig, DecodeConfig
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import read_rows
from manyheads.data.corpora.text import lines_as_they_come
from manyheads.errors import UserError
from manyheads.launcher.job import LocalJob
from manyheads.launcher.output import Output
from manyheads.launcher.spread import Spread
from manyheads.parallel.grid import Grid
from manyheads.parallel.watchdog import beat
from manyheads.tasks.trained import Trained, load_trained

_BATCHES_READ_AHEAD = 32  # sorted by length together
_PATIENCE_SECONDS = 1.0
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}

_Read = Callable[[int], Iterator[list]]  # from the most items in a chunk, to the chunks
_Answer = Callable[[Trained, list, int], Iterable[str]]  # from a chunk and its first line's number, to lines


@dataclass(frozen=True)
class Streaming:
    models: list[ModelFolder]
    decode: DecodeConfig
    prefix: str | None
    languages: Languages
    spread: Spread
    output: Path | None

    @classmethod
    def of(cls, command: str, models: Sequence[Path], output: Path | None, **flags: Any) -> Self:
        folders = [ModelFolder.find(path) for path in models]
        if (fitting := (task := folders[0].card.task).cls.command) != command:
            raise UserError(f"{folders[0].path} is a model for {task}: use manyheads {fitting}")
        spread = Spread(*(flags.pop(key) for key in ("tensor", "pipeline", "data", "precision")))
        settings = {key: value for key, value in flags.items() if value is not None}
        if "beam" in settings:  # the model's own way may be to sample
            settings = dict.fromkeys(("temperature", "top_k", "top_p")) | settings
        return cls(folders, *folders[0].decoding(settings), spread, output)

    def translate(self, input: Path | None, reading: dict[str, Any], n_best: int | None, job: LocalJob) -> None:
        self._answer_lines(input, reading, partial(self._translations, n_best), job)

    def generate(self, prompt: str | None, input: Path | None, reading: dict[str, Any], job: LocalJob) -> None:
        if prompt is None:
            return self._answer_lines(input, reading, self._continuations, job)
        return self._run(partial(_chunks, partial(iter, [prompt])), self._continued_prompt, job)

    def predict(self, input: Path | None, reading: dict[str, Any], with_scores: bool, job: LocalJob) -> None:
        self._answer_lines(input, reading, partial(self._predictions, with_scores), job)

    def _answer_lines(self, input: Path | None, settings: dict[str, Any], answer: _Answer, job: LocalJob) -> None:
        if input and input.is_file():
            reading, card = validate(Reading, settings, input), self.models[0].card
            side = Side(card.task.cls.roles[0], self.languages[0], reading.columns[0] if reading.columns else None)
            spread = self.spread.for_file(input, self.models, job)
            return replace(self, spread=spread)._run(
                partial(_chunks, partial(_column, side, reading, input)), answer, job
            )
        if any(settings.values()):
            raise UserError("--column, --format and --encoding are for a file: give it as --input")
        try:
            descriptor = os.open(input, os.O_RDONLY) if input else os.dup(sys.stdin.fileno())
        except OSError as error:
            raise UserError(f"cannot read {input}: {error.strerror}") from None
        # A rank that is started here has no standard input, but is handed a connection's descriptor.
        with Connection(descriptor, writable=False) as pipe:
            return self._run(partial(_as_it_comes, pipe, input or "standard input"), answer, job)

    def rescore(self, entry: dict[str, Any], job: LocalJob) -> None:
        values = {"source_lang": self.languages[0], "target_lang": self.languages[1], "train": [entry]}
        data = validate(DataConfig, values, "rescore")
        self._run(
            partial(_chunks, partial(Corpus("rescore", data.train[0], data).rows, keep_all=True)), self._scores, job
        )

    def _translations(self, n_best: int | None, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        sources = self.models[0].sources(lines, self.prefix, first)
        for number, translations in enumerate(
            model.ensemble.translate(sources, self.decode, n_best or 1, first), first
        ):
            for text, score in translations:
                yield f"{number}\t{score:.4f}\t{text}" if n_best else text

    def _scores(self, model: Trained, rows: list[tuple[str, str]], first: int) -> Iterator[str]:
        sources, targets = zip(*rows, strict=True)
        pairs = list(zip(self.models[0].sources(sources, self.prefix, first), targets, strict=True))
        return ("{:.4f}\t{:.4f}\t{}".format(*score) for score in model.ensemble.score(pairs, self.decode, first))

    def _continuations(self, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        meanings = {escape: character for character, escape in _ESCAPES.items()}
        prompts = [re.sub(r"\\[\\nr]", lambda escape: meanings[escape[0]], line) for line in lines]
        return (
            text.translate(str.maketrans(_ESCAPES))
            for text, _ in model.task.predict(model.ensemble, prompts, self.decode, first)
        )

    def _continued_prompt(self, model: Trained, prompts: list[str], first: int) -> list[str]:
        return [prompts[0] + model.task.predict(model.ensemble, prompts, self.decode, first)[0].text]

    def _predictions(self, with_scores: bool, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        answers = model.task.predict(model.ensemble, lines, self.decode, first)
        return (f"{text}\t{score:.4f}" if with_scores else text for text, score in answers)

    def _run(self, read: _Read, answer: _Answer, job: LocalJob) -> None:
        with Output.to(None if job.rank else self.output) as output:
            self.spread.run(partial(self._on_rank, read, answer, output), self.models, job)

    def _on_rank(self, read: _Read, answer: _Answer, to: Output, grid: Grid) -> None:
        model = load_trained(self.models, grid, self.spread.precision, languages=self.languages)
        chunks = read(self.decode.batch_size * grid.data.size * _BATCHES_READ_AHEAD)
        with to.open() if grid.is_main else nullcontext() as output:
            done = 0
            while (chunk := grid.world.from_first(lambda: next(chunks, None))) is not None:
                beat()
                text = "".join(f"{line}\n" for line in answer(model, chunk, done + 1))
                if output:
                    output.write(text.encode())
                    output.flush()
                done += len(chunk)


def _column(side: Side, reading: Reading, path: Path) -> Iterator[str]:
    return (text for (text,) in read_rows(Input(path), [side], reading, keep_all=True))


def _chunks(read: Callable[[], Iterator], size: int) -> Iterator[list]:
    items = read()
    while chunk := list(islice(items, size)):
        yield chunk


def _as_it_comes(pipe: Connection, origin: object, size: int) -> Iterator[list[str]]:
    """Whatever lines have come. While none do, empty chunks keep the ranks from taking the wait for a hang."""
    arrivals: Queue[list[str] | Exception | None] = Queue(maxsize=2)

    def listen() -> None:
        try:
            for lines in lines_as_they_come(os.fdopen(os.dup(pipe.fileno()), "rb"), origin):
                for start in range(0, len(lines), size):
                    arrivals.put(lines[start : start + size])
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            arrival = arrivals.get(timeout=_PATIENCE_SECONDS)
        except Empty:
            arrival = []
        if isinstance(arrival, Exception):
            raise arrival
        if arrival is None:
            return
        yield arrival
