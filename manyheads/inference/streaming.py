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
    models: list[ModelFolder]
    decode: DecodeConfig
    prefix: str | None
    languages: Languages
    spread: InferenceLayout
    output: Path | None

    @classmethod
    def of(cls, command: str, models: Sequence[Path], output: Path | None, **flags: Any) -> Self:
        folders = [ModelFolder.find(path) for path in models]
        if (fitting := (task := folders[0].card.task).cls.command) != command:
            raise UserError(f"{folders[0].path} is a model for {task}: use manyheads {fitting}")
        spread = InferenceLayout(*(flags.pop(key) for key in ("tensor", "pipeline", "data", "precision")))
        settings = {key: value for key, value in flags.items() if value is not None}
        if "beam" in settings:  # the model's own way may be to sample
            settings = dict.fromkeys(SAMPLING_KEYS) | settings
        return cls(folders, *folders[0].decoding(settings), spread, output)

    def translate(
        self,
        input: Path | None,
        reading: dict[str, Any],
        n_best: int | None,
        as_is: bool,
        terms: Path | None,
        job: LocalJob,
    ) -> None:
        self.check_output(terms)
        given = (n_best, as_is or bool(n_best), Glossary.of(terms, self.languages))
        self._answer_lines(input, reading, partial(self._translations, *given), job, "translate", *given)

    def check_output(self, *inputs: Path | None) -> None:
        """Refuse to replace any of these, a stored file, or a corpus of a model's run."""
        if self.output:
            corpora = chain.from_iterable(corpus_files_of_run(model.path) for model in self.models)
            refuse_to_replace(self.output, chain(filter(None, inputs), corpora))

    def translate_corpus(self, corpus: Corpus, job: LocalJob) -> None:
        self._run(partial(in_chunks, corpus.texts_to_translate), self._with_translations, job, self.output)

    def score_corpus(self, corpus: Corpus, job: LocalJob) -> None:
        self._run(partial(in_chunks, corpus.rows_as_read), self._mean_log_probabilities, job, self.output)

    def generate(self, prompt: str | None, input: Path | None, reading: dict[str, Any], job: LocalJob) -> None:
        if prompt is None:
            return self._answer_lines(input, reading, self._continuations, job, "generate")
        self.check_output()
        return self._run(partial(in_chunks, partial(iter, [prompt])), self._continued_prompt, job)

    def predict(self, input: Path | None, reading: dict[str, Any], with_scores: bool, job: LocalJob) -> None:
        self._answer_lines(input, reading, partial(self._predictions, with_scores), job, "predict", with_scores)

    def _answer_lines(
        self, input: Path | None, settings: dict[str, Any], answer: _Answer, job: LocalJob, *identity: object
    ) -> None:
        self.check_output(input or standard_input())
        if input and input.is_file():
            reading, card = validate(Reading, settings, input), self.models[0].card
            roles, columns = card.task.cls.columns()[: card.task.cls.inputs], reading.columns or ()
            roles = roles[:1] if reading.format == "text" else roles  # whole lines, with their tabs
            if len(columns) not in (0, len(roles)):
                raise UserError(f"give --column once for each of these: {', '.join(map(str, roles))}")
            sides = [Side(role, self.languages[0], column) for role, column in zip_longest(roles, columns)]
            spread = self.spread.for_size(input.stat().st_size, self.models, job)
            identity += (reading, job.once(partial(remembered_digest, input, "sha256")) if self.output else None)
            return replace(self, spread=spread)._run(
                partial(in_chunks, partial(_inputs, sides, reading, input)), answer, job, *identity
            )
        if any(settings.values()):
            raise UserError("--column, --format and --encoding are for a file: give it as --input")
        try:
            descriptor = os.open(input, os.O_RDONLY) if input else os.dup(sys.stdin.fileno())
        except OSError as error:
            raise UserError(f"cannot read {input}: {error.strerror}") from None
        # A rank that is started here has no standard input, but is handed a connection's descriptor.
        with Connection(descriptor, writable=False) as pipe:
            return self._run(partial(as_it_comes, pipe, input or "standard input"), answer, job)

    def rescore(self, entry: dict[str, Any], job: LocalJob) -> None:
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
        folder, request = self.models[0], DecodingRequest(self.decode, self.prefix, self.languages)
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
        return ("{:.4f}\t{:.4f}\t{}".format(*score) for score in self._scored(model, rows, first))

    def _mean_log_probabilities(self, model: Trained, rows: list[tuple[str, str]], first: int) -> Iterator[str]:
        return (f"{score.log_probability / score.tokens:.4f}" for score in self._scored(model, rows, first))

    def _scored(self, model: Trained, rows: list[tuple[str, str]], first: int) -> list[PairScore]:
        sources = self.models[0].sources([row[0] for row in rows], self.prefix, first)
        return model.ensemble.score(
            [(text, row[1]) for text, row in zip(sources, rows, strict=True)], self.decode, first
        )

    def _with_translations(self, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        translations = self._translations(None, True, Glossary({}), model, lines, first)
        return (f"{line}\t{translation}" for line, translation in zip(lines, translations, strict=True))

    def _continuations(self, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        prompts = list(map(unescaped, lines))
        return (
            text.translate(str.maketrans(_ESCAPES))
            for text, _ in model.task.predict(model.ensemble, prompts, self.decode, first)
        )

    def _continued_prompt(self, model: Trained, prompts: list[str], first: int) -> list[str]:
        found = model.task.predict(model.ensemble, prompts, self.decode, first)
        return [prompt + text for prompt, (text, _) in zip(prompts, found, strict=True)]

    def _predictions(self, with_scores: bool, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        answers = model.task.predict(model.ensemble, lines, self.decode, first)
        return (f"{text}\t{score:.4f}" if with_scores else text for text, score in answers)

    def _run(self, read: Read, answer: _Answer, job: LocalJob, *identity: object) -> None:
        """With the `identity` of the input and of what is done to it, an output file can be resumed."""
        settings = [self.decode.model_dump(exclude={"batch_size"}), self.prefix, self.languages, self.spread.precision]
        made_from = {
            "input": sha256_of_json(repr(identity)),
            "models": sha256_of_json([model.fingerprint for model in self.models]),
            "settings": sha256_of_json(settings),
        }
        with LineOutput.to(None if job.rank else self.output, made_from if identity else None) as output:
            self.spread.run(partial(self._on_rank, read, answer, output), self.models, job)

    def _on_rank(self, read: Read, answer: _Answer, to: LineOutput, grid: Grid) -> None:
        model = load_trained(self.models, replace(grid, data=ALONE), self.spread.precision, languages=self.languages)
        answer_chunks(read, partial(answer, model), self.decode.batch_size * _BATCHES_READ_AHEAD, to, grid)


def unescaped(line: str) -> str:
    meanings = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\[\\nr]", lambda found: meanings[found[0]], line)


def _inputs(sides: list[Side], reading: Reading, path: Path) -> Iterator[str]:
    rows = read_rows(Input(path), sides, reading, keep_all=True)
    return ("\t".join(map(single_spaced, row)) if row[1:] else row[0] for row in rows)
