"""The commands that answer lines: a chunk of input at a time, each answered before more is awaited."""

import json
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
from manyheads.config.corpora import Reading, Sampled
from manyheads.config.decode import SAMPLING_KEYS, DecodeConfig
from manyheads.config.reading import validate
from manyheads.config.resolved import DataSpec
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.columns import Side, advising_column
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import read_rows
from manyheads.data.corpora.text import single_spaced
from manyheads.data.links import as_text
from manyheads.data.tokenizers.base import with_prefix
from manyheads.decoding.alignment import links_of_pairs
from manyheads.decoding.ensemble import Ensemble, PairScore, Translation
from manyheads.errors import UserError
from manyheads.files import remembered_digest, sha256_of_json
from manyheads.inference.chunks import Read, as_it_comes, in_chunks
from manyheads.inference.layout import InferenceLayout
from manyheads.inference.looking_back import LookBack
from manyheads.inference.output import LineOutput
from manyheads.inference.sharing import Answer, answer_chunks
from manyheads.metrics.rewards import Rewards
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE
from manyheads.parallel.watchdog import patiently
from manyheads.ranks.job import LocalJob
from manyheads.tasks.sequence_to_sequence import SequenceToSequence
from manyheads.tasks.trained import Trained, load_trained

_BATCHES_READ_AHEAD = 32  # sorted by length together
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}

Answering = Callable[[Trained, list, int], Iterable[str | Answer]]  # from a chunk and its first line's number, to lines


@dataclass(frozen=True)
class Streaming:
    """Some stored models, with how they are to decode and where their lines go. `translating.py` builds on it."""

    models: list[ModelFolder]
    decode: DecodeConfig
    prefix: str | None
    languages: Languages
    layout: InferenceLayout
    output: Path | None
    data: DataSpec | None = None  # of a run that is to start from the model, whose way to read texts is then used
    look_back: LookBack | None = None  # if set, each item is `Following` others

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

    def sample_preferences(self, corpus: Corpus, job: LocalJob) -> None:
        """Write a line of JSON for each source of a corpus with `sampled_by`: itself, its best sample, its worst."""
        answer = partial(self._best_and_worst, corpus)
        identity = ("pairs", self.output, corpus.settings)
        self._run(partial(in_chunks, corpus.given.rows), answer, job, *identity)

    def score_preferences(self, corpus: Corpus, made_from: object, job: LocalJob) -> None:
        """Write a line for each row of a corpus of preferences: the log-probabilities of its two texts."""
        answer = partial(self._both_log_probabilities, corpus.prefix)
        self._run(partial(in_chunks, corpus.rows), answer, job, "reference", self.output, made_from)

    def generate(self, prompt: str | None, input: Path | None, reading: dict[str, Any], job: LocalJob) -> None:
        """Write `prompt` with its continuation or, if there is none, the continuation of each line of input."""
        if prompt is None:
            return self.answer_lines(input, reading, self._continuations, job, "generate")
        self.check_output()
        return self._run(partial(in_chunks, partial(iter, [prompt])), self._continued_prompt, job)

    def predict(self, input: Path | None, reading: dict[str, Any], with_scores: bool, job: LocalJob) -> None:
        """Write the task's prediction for each line of `input` or of standard input."""
        self.answer_lines(input, reading, partial(self._predictions, with_scores), job, "predict", with_scores)

    def answer_lines(
        self, input: Path | None, settings: dict[str, Any], answer: Answering, job: LocalJob, *identity: object
    ) -> None:
        """Answer each line of a file, a pipe or standard input. `settings` say how a file is read."""
        self.check_output(input or standard_input())
        if input and input.is_file():
            self._answer_file(input, validate(Reading, settings, input), answer, job, *identity)
        elif any(settings.values()):
            raise UserError("--column, --format and --encoding are for a file: give it as --input")
        else:
            self._answer_pipe(input, answer, job)

    def _answer_file(self, path: Path, reading: Reading, answer: Answering, job: LocalJob, *identity: object) -> None:
        """Answer each row of a regular file."""
        task = self.models[0].card.task.cls
        roles = task.columns()[: task.inputs]
        if reading.format == "text":  # whole lines, with their tabs
            roles = roles[:1]
        columns = reading.columns or ()
        if len(columns) not in (0, len(roles)):
            raise UserError(f"give --column once for each of these: {', '.join(map(str, roles))}")
        sides = [Side(role, self.languages[0], column) for role, column in zip_longest(roles, columns)]
        self.answer_items(path, partial(_inputs, sides, reading, path), answer, job, *identity, reading)

    def answer_items(
        self, path: Path, items: Callable[[], Iterator], answer: Answering, job: LocalJob, *identity: object
    ) -> None:
        """Answer the items that are read from a regular file, on as many ranks as suit its size. It can be resumed."""
        layout = self.layout.for_size(path.stat().st_size, self.models, job)
        digest = job.once(partial(remembered_digest, path, "sha256")) if self.output else None
        replace(self, layout=layout)._run(
            partial(in_chunks, partial(advising_column, items)), answer, job, *identity, digest
        )

    def _answer_pipe(self, path: Path | None, answer: Answering, job: LocalJob) -> None:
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
        self._answer_pairs("rescore", entry, self._scores, job)

    def align(self, entry: dict[str, Any], job: LocalJob) -> None:
        """Write the word alignment of each pair of a corpus, which `entry` describes as for `rescore`."""
        self._answer_pairs("align", entry, self._links, job)

    def _answer_pairs(self, command: str, entry: dict[str, Any], answer: Answering, job: LocalJob) -> None:
        """Answer each pair of a corpus. The work can be resumed if its sides are regular files."""
        values = {"source_lang": self.languages[0], "target_lang": self.languages[1], "train": [entry]}
        data = validate(DataSpec, values, command)
        corpus = Corpus(command, data.train[0], data)
        self.check_output(*(file.path for files in corpus.inputs() for file in files))
        can_resume = self.output and all(file.path.is_file() for files in corpus.inputs() for file in files)
        identity = (command, job.once(corpus.fingerprint), corpus.settings) if can_resume else ()
        self._run(partial(in_chunks, partial(corpus.rows, keep_all=True)), answer, job, *identity)

    def translations_as_is(
        self, model: Trained, lines: list[str], first: int, n_best: int = 1
    ) -> list[list[Translation]]:
        """Return the `n_best` translations of each line, which the model is given whole."""
        sources = self.models[0].sources(lines, self.prefix, first)
        return self.dividing(model).translate(sources, self.decode, n_best, first)

    def dividing(self, model: Trained) -> Ensemble:
        """Return the models as they translate here: in parts, where a source is too long for them."""
        return model.ensemble.dividing(self.prefix, self.models[0].longest_part(self.request))

    @property
    def request(self) -> DecodingRequest:
        return DecodingRequest(self.decode, self.prefix, self.languages)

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
        translations = self.translations_as_is(model, lines, first)
        return (f"{line}\t{best.text}" for line, (best,) in zip(lines, translations, strict=True))

    def _best_and_worst(self, corpus: Corpus, model: Trained, rows: list[tuple[str, ...]], first: int) -> Iterator[str]:
        """Yield a line of JSON for each row. Where no sample is better than another, both texts are the same."""
        entry = corpus.entry
        assert isinstance(entry, Sampled)
        lists = self.translations_as_is(model, [row[0] for row in rows], first, entry.samples)
        outputs = [text for samples in lists for text, _ in samples]
        sources, references = ([row[side] for row in rows for _ in range(entry.samples)] for side in (0, 1))
        if model.task.keeps_spacing:  # as in training
            sources = [model.task.tokenizer.spelling(ids) for ids in model.task.tokenizer.encode(sources)]
        with patiently():
            rewards, _ = Rewards(entry.ranked_by, corpus.languages[1], ScoreConfig())(sources, outputs, references)
        for row, samples, of_row in zip(rows, lists, rewards.reshape(len(rows), -1), strict=True):
            yield json.dumps([row[0], samples[of_row.argmax()].text, samples[of_row.argmin()].text])

    def _both_log_probabilities(
        self, prefix: str, model: Trained, rows: list[tuple[str, ...]], _: int
    ) -> Iterator[str]:
        """Return a line for each row, with the log-probabilities of its chosen and its rejected text."""
        assert isinstance(model.task, SequenceToSequence)
        pairs = [
            (with_prefix(prefix, source) if source.strip() else "-", text) for source, *texts in rows for text in texts
        ]
        values = model.task.log_probabilities(model.ensemble, pairs, self.decode)
        return (f"{chosen:.6f}\t{rejected:.6f}" for chosen, rejected in values.reshape(-1, 2))

    def _links(self, model: Trained, rows: list[tuple[str, str]], first: int) -> Iterator[str]:
        """Return a line for each pair, with the links between its words."""
        sources = self.models[0].sources([row[0] for row in rows], self.prefix, first)
        return map(as_text, links_of_pairs(model.ensemble, rows, sources, self.decode, first))

    def _continuations(self, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        """Return each prompt's continuation as one line. Line breaks and backslashes are escaped in both."""
        prompts = list(map(unescaped, lines))
        predictions = model.task.predict(model.ensemble, prompts, self.decode, first)
        return (escaped(text) for text, _ in predictions)

    def _continued_prompt(self, model: Trained, prompts: list[str], first: int) -> list[str]:
        """Return each prompt joined to its continuation, or else its answer alone, with nothing escaped."""
        predictions = model.task.predict(model.ensemble, prompts, self.decode, first)
        if model.task.target_is_text:
            return [text for text, _ in predictions]
        return [prompt + text for prompt, (text, _) in zip(prompts, predictions, strict=True)]

    def _predictions(self, with_scores: bool, model: Trained, lines: list[str], first: int) -> Iterator[str]:
        """Return the task's answer to each line, with a tab and its score if `with_scores`."""
        answers = model.task.predict(model.ensemble, lines, self.decode, first)
        return (f"{text}\t{score:.4f}" if with_scores else text for text, score in answers)

    def _run(self, read: Read, answer: Answering, job: LocalJob, *identity: object) -> None:
        """Open the output, start the ranks, and have them answer all that `read` gives.

        With the `identity` of the input and of what is done to it, an output file can be resumed.
        """
        if self.look_back:
            read = partial(self.look_back.chunks, read)
        settings = [self.decode.model_dump(exclude={"batch_size"}), self.prefix, self.languages, self.layout.precision]
        made_from = {
            "input": sha256_of_json(repr(identity)),
            "models": sha256_of_json([model.fingerprint for model in self.models]),
            "settings": sha256_of_json(settings),
        }
        with LineOutput.to(None if job.rank else self.output, made_from if identity else None) as output:
            self.layout.run(partial(self._on_rank, read, answer, output), self.models, job)

    def _on_rank(self, read: Read, answer: Answering, to: LineOutput, grid: Grid) -> None:
        """Load this rank's part of the models, and take part in answering the input."""
        model = load_trained(self.models, replace(grid, data=ALONE), self.layout.precision, self.data, self.languages)
        answer_chunks(read, partial(answer, model), self.decode.batch_size * _BATCHES_READ_AHEAD, to, grid)


def escaped(text: str) -> str:
    """Return a text as one line, with each backslash, newline and carriage return escaped."""
    return text.translate(str.maketrans(_ESCAPES))


def unescaped(line: str) -> str:
    """Return the line with each escaped backslash, newline and carriage return turned into that character."""
    meanings = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\[\\nr]", lambda match: meanings[match[0]], line)


def _inputs(sides: list[Side], reading: Reading, path: Path) -> Iterator[str]:
    """Return the model's input for each row of a file. That of several columns has tabs between them."""
    rows = read_rows(Input(path), sides, reading, keep_all=True)
    return ("\t".join(map(single_spaced, row)) if len(row) > 1 else row[0] for row in rows)
