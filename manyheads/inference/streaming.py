"""The commands that answer lines: a chunk of input at a time, each answered before more is awaited."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from manyheads.checkpoint.model_folder import DecodingRequest, Languages, ModelFolder
from manyheads.checkpoint.replacing import corpus_files_of_run, refuse_to_replace, standard_input
from manyheads.config.corpora import Reading
from manyheads.config.decode import SAMPLING_KEYS, DecodeConfig
from manyheads.config.reading import validate
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import read_rows
from manyheads.data.corpora.text import single_spaced
from manyheads.decoding.ensemble import PairScore
from manyheads.documents.glossary import Glossary
from manyheads.documents.lines import RealText
from manyheads.errors import UserError
from manyheads.files import remembered_digest, sha256_of_json
from manyheads.inference.chunks import Read, as_it_comes, in_chunks
from manyheads.inference.layout import InferenceLayout
from manyheads.inference.output import LineOutput
from manyheads.inference.sharing import answer_chunks
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE
from manyheads.ranks.job import LocalJob
from manyheads.tasks.trained import Trained, load_trained

_BATCHES_READ_AHEAD = 32  # sorted by length together
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}

_Answer = Callable[[Trained, list, int], Iterable[str]]  # from a chunk and its first line's number, to lines


@dataclass(frozen=True)
class Streaming:
    """Some stored models, with how they are to decode and where their lines go. Its public methods are the commands."""

    models: list[ModelFolder]
    decode: DecodeConfig
    prefix: str | None
    languages: Languages
    layout: InferenceLayout
    output: Path | None

    @classmethod
    def of(cls, command: str, models: Sequence[Path], output: Path | None, **flags: Any) -> Self:
        """Find the models and settle their decoding from a command's flags. Refuse a model for another command."""
        folders = [ModelFolder.find(path) for path in models]
        task = folders[0].card.task
        if task.cls.command != command:
            raise UserError(f"{folders[0].path} is a model for {task}: use manyheads {task.cls.command}")
        layout = InferenceLayout(*(flags.pop(key) for key in ("tensor", "pipeline", "data", "precision")))
        settings = {key: value for key, value in flags.items() if value is not None}
        if "beam" in settings:  # the model's own way may be to sample
            settings = dict.fromkeys(SAMPLING_KEYS) | settings
        decode, prefix, languages = folders[0].decoding(settings)
        return cls(folders, decode, prefix, languages, layout, output)

    def translate(
        self,
        input: Path | None,
        reading: dict[str, Any],
        n_best: int | None,
        as_is: bool,
        glossary_file: Path | None,
        job: LocalJob,
    ) -> None:
        """Write a translation of each line of `input` or of standard input, or the `n_best` with their scores."""
        self.check_output(glossary_file)
        as_is = as_is or bool(n_best)
        glossary = Glossary.of(glossary_file, self.languages)
        answer = partial(self._translations, n_best, as_is, glossary)
        self._answer_lines(input, reading, answer, job, "translate", n_best, as_is, glossary)

    def check_output(self, *inputs: Path | None) -> None:
        """Refuse an output that would replace any of `inputs`, a stored file, or a corpus of a model's run."""
        if self.output:
            corpora = chain.from_iterable(corpus_files_of_run(model.path) for model in self.models)
            refuse_to_replace(self.output, chain(filter(None, inputs), corpora))

    def translate_corpus(self, corpus: Corpus, job: LocalJob) -> None:
        """Write a line for each text of the corpus: the text, a tab and its translation."""
        self._run(partial(in_chunks, corpus.texts_to_translate), self._with_translations, job, self.output)

    def score_corpus(self, corpus: Corpus, job: LocalJob) -> None:
        """Write a line for each pair of the corpus: the mean log-probability of its target's tokens."""
        self._run(partial(in_chunks, corpus.rows_as_read), self._mean_log_probabilities, job, self.output)

    def generate(self, prompt: str | None, input: Path | None, reading: dict[str, Any], job: LocalJob) -> None:
        """Write `prompt` with its continuation or, if there is none, the continuation of each line of input."""
        if prompt is None:
            return self._answer_lines(input, reading, self._continuations, job, "generate")
        self.check_output()
        return self._run(partial(in_chunks, partial(iter, [prompt])), self._continued_prompt, job)

    def predict(self, input: Path | None, reading: dict[str, Any], with_scores: bool, job: LocalJob) -> None:
        """Write the task's prediction for each line of `input` or of standard input."""
        self._answer_lines(input, reading, partial(self._predictions, with_scores), job, "predict", with_scores)

    def _answer_lines(
        self, input: Path | None, settings: dict[str, Any], answer: _Answer, job: LocalJob, *identity: object
    ) -> None:
        """Answer each line of a file, a pipe or standard input. `settings` say how a file is read."""
        self.check_output(input or standard_input())
        if input and input.is_file():
            self._answer_file(input, validate(Reading, settings, input), answer, job, *identity)
        elif any(settings.values()):
            raise UserError("--column, --format and --encoding are for a file: give it as --input")
        else:
            self._answer_pipe(input, answer, job)

    def _answer_file(self, path: Path, reading: Reading, answer: _Answer, job: LocalJob, *identity: object) -> None:
        """Answer each row of a regular file, on as many ranks as suit its size. The work can be resumed."""
        task = self.models[0].card.task.cls
        roles = task.columns()[: task.inputs]
        if reading.format == "text":  # whole lines, with their tabs
            roles = roles[:1]
        columns = reading.columns or ()
        if len(columns) not in (0, len(roles)):
            raise UserError(f"give --column once for each of these: {', '.join(map(str, roles))}")
        sides = [Side(role, self.languages[0], column) for role, column in zip_longest(roles, columns)]
        layout = self.layout.for_size(path.stat().st_size, self.models, job)
        digest = job.once(partial(remembered_digest, path, "sha256")) if self.output else None
        read = partial(in_chunks, partial(_inputs, sides, reading, path))
        replace(self, layout=layout)._run(read, answer, job, *identity, reading, digest)

    def _answer_pipe(self, path: Path | None, answer: _Answer, job: LocalJob) -> None:
        """Answer the lines of a named pipe, or else of standard input, as they come."""
        try:
            descriptor = os.open(path, os.O_RDONLY) if path else os.dup(sys.stdin.fileno())
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        # A rank that is started here has no standard input, but is handed a connection's descriptor.
        with Connection(descriptor, writable=False) as pipe:
            self._run(partial(as_it_comes, pipe, path or "standard input"), answer, job)

    def rescore(self, entry: dict[str, Any], job: LocalJob) -> None:
        """Write the scores of each pair of a corpus, which `entry` describes as an entry of `data.train` does."""
        values = {"source_lang": self.languages[0], "target_lang": self.languages[1], "train": [entry]}
        data = validate(DataSpec, values, "rescore")
        corpus = Corpus("rescore", data.train[0], data)
        self.check_output(*(file.path for files in corpus.inputs() for file in files))
        can_resume = self.output and all(file.path.is_file() for files in corpus.inputs() for file in files)
        identity = (job.once(corpus.fingerprint), corpus.settings) if can_resume else ()
        self._run(partial(in_chunks, partial(corpus.rows, keep_all=True)), self._scores, job, *identity)

    def _translations(
        self, n_best: int | None, as_is: bool, glossary: Glossary, model: Trained, lines: list[str], first: int
    ) -> Iterator[str]:
        """Yield the translation of each line or, with `n_best`, that many lines of its number, a score and a text."""
        folder = self.models[0]
        request = DecodingRequest(self.decode, self.prefix, self.languages)
        lines = folder.with_own_tag(lines, self.prefix)
        sources = folder.sources(lines, self.prefix, first)
        ensemble = model.ensemble.dividing(self.prefix, folder.longest_part(request))
        if real_text := RealText.of(folder, ensemble, request, as_is, glossary):
            yield from real_text.translate(lines, self.prefix, first)
            return
        for number, translations in enumerate(ensemble.translate(sources, self.decode, n_best or 1, first), first):
            for text, score in translations:
                yield f"{number}\t{score:.4f}\t{text}" if n_best else text

    def _scores(self, model: Trained, rows: list[tuple[str, str]], first: int) -> Iterator[str]:
        """Return a line for each pair, with the fields of its `PairScore` between tabs."""
        return ("{:.4f}\t{:.4f}\t{}".format(*score) for score in self._scored(model, rows, first))

    def _mean_log_probabilities(self, model: Trained, rows: list[tuple[str, str]], first: int) -> Iterator[str]:
        """Return a line for each pair, with the mean log-probability of its target's tokens."""
        return (f"{score.log_probability / score.tokens:.4f}" for score in self._scored(model, rows, first))

    def _scored(self, model: Trained, rows: list[tuple[str, str]], first: int) -> list[PairScore]:
        """Return how likely each row's target is as the translation of its source."""
        sources = self.models[0].sources([row[0] for row in rows], self.prefix, first)
        pairs = [(source, row[1]) for source, row in zip(sources, rows, strict=True)]
        return model.ensemble.score(pairs, self.decode, first)

    def _with_translations(self, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        """Return each line with a tab and its translation after it."""
        translations = self._translations(None, True, Glossary({}), model, lines, first)
        return (f"{line}\t{translation}" for line, translation in zip(lines, translations, strict=True))

    def _continuations(self, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        """Return each prompt's continuation as one line. Line breaks and backslashes are escaped in both."""
        prompts = list(map(unescaped, lines))
        predictions = model.task.predict(model.ensemble, prompts, self.decode, first)
        return (text.translate(str.maketrans(_ESCAPES)) for text, _ in predictions)

    def _continued_prompt(self, model: Trained, prompts: list[str], first: int) -> list[str]:
        """Return each prompt joined to its continuation, with nothing escaped."""
        predictions = model.task.predict(model.ensemble, prompts, self.decode, first)
        return [prompt + text for prompt, (text, _) in zip(prompts, predictions, strict=True)]

    def _predictions(self, with_scores: bool, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        """Return the task's answer to each line, with a tab and its score if `with_scores`."""
        answers = model.task.predict(model.ensemble, lines, self.decode, first)
        return (f"{text}\t{score:.4f}" if with_scores else text for text, score in answers)

    def _run(self, read: Read, answer: _Answer, job: LocalJob, *identity: object) -> None:
        """Open the output, start the ranks, and have them answer all that `read` gives.

        With the `identity` of the input and of what is done to it, an output file can be resumed.
        """
        settings = [self.decode.model_dump(exclude={"batch_size"}), self.prefix, self.languages, self.layout.precision]
        made_from = {
            "input": sha256_of_json(repr(identity)),
            "models": sha256_of_json([model.fingerprint for model in self.models]),
            "settings": sha256_of_json(settings),
        }
        with LineOutput.to(None if job.rank else self.output, made_from if identity else None) as output:
            self.layout.run(partial(self._on_rank, read, answer, output), self.models, job)

    def _on_rank(self, read: Read, answer: _Answer, to: LineOutput, grid: Grid) -> None:
        """Load this rank's part of the models, and take part in answering the input."""
        model = load_trained(self.models, replace(grid, data=ALONE), self.layout.precision, languages=self.languages)
        answer_chunks(read, partial(answer, model), self.decode.batch_size * _BATCHES_READ_AHEAD, to, grid)


def unescaped(line: str) -> str:
    """Return the line with each escaped backslash, newline and carriage return turned into that character."""
    meanings = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\[\\nr]", lambda match: meanings[match[0]], line)


def _inputs(sides: list[Side], reading: Reading, path: Path) -> Iterator[str]:
    """Return the model's input for each row of a file. That of several columns has tabs between them."""
    rows = read_rows(Input(path), sides, reading, keep_all=True)
    return ("\t".join(map(single_spaced, row)) if len(row) > 1 else row[0] for row in rows)
