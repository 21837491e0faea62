"""The half of a task that concerns data: how rows are read and checked, and what examples are made of them."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from manyheads.config.choice import Configurable
from manyheads.config.corpora import Reading
from manyheads.config.resolved import DataSpec
from manyheads.data.context import Context, earlier_of
from manyheads.data.corpora.columns import LABEL, SOURCE, TARGET, TEXT, Role, Side
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import placed_rows
from manyheads.data.corpora.tagged_words import TAGS, WORDS
from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.manifest import HeldOut
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.tokenizers.base import UNK, Frame, Tokenizer
from manyheads.errors import UserError

Item = TypeVar("Item")

_COMMON_ROLES = {role.name: role for role in (SOURCE, TARGET, TEXT, LABEL, WORDS, TAGS)}


class Nouns(NamedTuple):
    """What messages call the things of a task."""

    row: str = "sentence"  # of a file
    example: str = "example"  # in training
    input: str = "input"
    answer: str = "prediction"


class TaskData(Configurable):
    """The base class of a task's data half.

    It says which columns the task reads, and turns their rows into examples.
    """

    roles: ClassVar[tuple[Role | str, ...]]  # of a file's columns. A name stands for a common role, or for a heading
    inputs: ClassVar[int] = 1  # how many of those are the input, which a row holds with tabs between them
    training_columns: ClassVar[tuple[str, ...]] = ()  # of numbers, which only training corpora have and a loss reads
    target_is_text: ClassVar[bool] = False  # and not labels; then further columns are further references
    answers_recur: ClassVar[bool] = False  # so one that a held-out set has too, such as "Yes.", gives nothing away
    reads_one_file: ClassVar[bool] = False  # and never `source` and `target`
    keeps_spacing: ClassVar[bool] = False
    always_varies: ClassVar[bool] = False  # from epoch to epoch, even with no subword dropout
    nouns: ClassVar[Nouns] = Nouns()

    # Set by `with_vocabulary`, and so not there while rows are read.
    tokenizer: Tokenizer
    labels: Sequence[str]
    label_ids: dict[str, int]
    max_length: int
    usual_ratios: Mapping[tuple, float] = {}  # while data is prepared: see `usual_ratio`
    languages: tuple[str | None, str | None] = (None, None)  # set by `between`

    def __init__(self, data: DataSpec, settings: Any = None) -> None:
        self.data = data
        self.settings = settings

    @classmethod
    def columns(cls) -> list[Role]:
        """Return the roles of the columns that every corpus of this task has."""
        roles = []
        for number, role in enumerate(cls.roles):
            if not isinstance(role, Role):
                role = _COMMON_ROLES.get(role) or Role(role)
            roles.append(replace(role, is_input=number < cls.inputs))
        return roles

    @classmethod
    def check_can_prepare(cls, data: DataSpec) -> None:
        """Raise a `UserError` if `data` lacks a key that preparing needs. Other commands can do without."""
        if not data.train:
            raise UserError(f"data.train is not set. A config for {data.task} needs data.train")

    @classmethod
    def completed(cls, made_up: Examples) -> Examples:
        """Return made-up examples, as a trial step uses them, with the further arrays that this task's own have."""
        ones = Sentences.from_numbers([[1.0]] * len(made_up))
        return made_up.with_arrays(**dict.fromkeys(cls.training_columns, ones))

    @property
    def context(self) -> Context:
        """How much of their earlier sentences the sources carry in training."""
        return Context(self.data.context, self.data.context_sides)

    def with_numbers(self, examples: Examples, pairs: Sequence[Pair]) -> Examples:
        """Give each example, of which there is one for each pair, an array for each of the `training_columns`."""
        arrays = {
            name: Sentences.from_numbers([[float(pair.further[place])] for pair in pairs])
            for place, name in enumerate(self.training_columns)
        }
        return examples.with_arrays(**arrays)

    def with_vocabulary(self, tokenizer_file: Path, labels: Sequence[str], max_length: int) -> Self:
        """Return a copy of this task that can encode rows, with this tokenizer, these labels and this limit."""
        task = copy.copy(self)
        task.tokenizer = self._tokenizer_of(tokenizer_file)
        task.labels = labels
        task.max_length = max_length
        task.label_ids = {label: id_ for id_, label in enumerate(labels)}
        return task

    def _tokenizer_of(self, file: Path) -> Tokenizer:
        """Load the tokenizer, with `data.prompt` around each source if there is one."""
        if not self.data.prompt:
            return self.data.vocab_type.build(file, self.keeps_spacing)
        from manyheads.data.tokenizers.prompted import Prompted  # it brings in Jinja

        return Prompted(file, self.data).between(*self.data.languages)

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        """Return a copy of this task for text in these languages, which a multilingual import has to be told."""
        task = copy.copy(self)
        task.tokenizer = self.tokenizer.between(source_lang, target_lang)
        task.languages = (source_lang, target_lang)
        return task

    @property
    def usual_ratio(self) -> float:
        """The count of tokens that a usual target of these languages has for each token of its source."""
        ratio = self.data.length_ratio
        return self.usual_ratios.get(self.languages, 1.0) if ratio == "auto" else ratio

    @property
    def frame(self) -> Frame:
        """The special tokens around a source."""
        return self.tokenizer.frame("source")

    @property
    def room(self) -> int:
        """The most tokens that a source may have, not counting its frame."""
        return max(self.max_length - self.frame.size, 1)

    def read(self, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        """Yield the rows of these files, each with its place, as far as they are in the range `reading.rows`."""
        return in_range(chain.from_iterable(placed_rows(file, sides, reading, keep_all) for file in files), reading)

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """Return the row as it is kept, an input and its target, or refuse it with a message that names `place`.

        `labels` are those that it may have, if known yet. By default, only its spacing is tidied.
        """
        return tuple(map(single_spaced, row))

    def labels_in(self, target: str) -> Iterable[str]:
        """Return the labels that a row's target holds. There are none if the target is text."""
        return ()

    def label_list(self, found: Counter[str]) -> list[str]:
        """Return the task's labels in the order of their ids, given how often each is in the training data."""
        return []

    def sentences(self, source: str, target: str) -> Iterable[str]:
        """Return the pieces of a row's text to learn the vocabulary from.

        By default they are the source in parts of up to 1,000 characters, since SentencePiece passes over long ones.
        """
        return re.findall(r".{1,1000}(?!\S)|.{1,1000}", source)

    def encode(self, rows: Sequence[Row]) -> Examples:
        """Return the examples of every row, cut or divided to fit in `max_length`."""
        raise NotImplementedError

    def by_word(self, sentences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Return, for each sentence, the ids of each of its words. A word has one id at least."""
        pieces = iter(self.tokenizer.encode_words([word for words in sentences for word in words]))
        return [[ids or [UNK] for ids in islice(pieces, len(words))] for words in sentences]

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Return the examples to store for some rows of one corpus, without those that their tokens rule out.

        An override records in `report` what it leaves out or cuts.
        """
        return self.with_numbers(self.encode([pair.row for pair in pairs]), pairs)

    def preferences_for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Do what `for_training` does for rows with a rejected text, each of which becomes a group of two."""
        raise NotImplementedError

    def varied(self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None) -> Examples:
        """Return stored examples as one epoch sees them: by default, with any subword dropout applied to the source."""
        return dropout.apply_to_source(examples, rng) if dropout else examples

    def targets_an_epoch(self, source_tokens: int, target_tokens: int) -> int:
        """Return how many targets the model predicts in an epoch, given the counts of tokens that are stored."""
        return target_tokens

    def for_scoring(self, rows: Sequence[Row]) -> Examples:
        """Return the examples on which to measure the loss. Their random variation is the same each time."""
        return self.varied(self.encode(rows), np.random.default_rng(0), None)

    def held_out_examples(self, held_out: HeldOut) -> Examples:
        """Return `for_scoring` of a held-out set, with any context from its earlier rows and their references."""
        examples = self.for_scoring(held_out.rows)
        if not (self.context.tokens and held_out.documents):
            return examples
        sources = held_out.plain_sources(self.data.prefix, {*self.data.tags, *self.tokenizer.tags})
        earlier = earlier_of(self.context, sources, held_out.references[0], held_out.documents)
        return self.context.added_to(examples, earlier, self.tokenizer, self.max_length)


def task_of(data: DataSpec) -> Any:
    """Build the task that `data.task` names. It has no vocabulary yet.

    The result is a `Task`, which is defined in a package above this one.
    """
    return data.task.build(data)


def in_range(rows: Iterable[Item], reading: Reading) -> Iterator[Item]:
    """Yield the rows in the range `reading.rows`, which counts from 1, or all if it is not set.

    Refuse a range that goes past the last row.
    """
    if reading.rows is None:
        yield from rows
        return
    first, last = reading.rows
    count = 0
    for count, row in enumerate(rows, 1):
        if count >= first:
            yield row
        if count == last:
            return
    raise UserError(f"rows=[{first}, {last}] is more than the {count:,} rows of its corpus")
