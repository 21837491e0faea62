"""The half of a task that concerns data: how rows are read and checked, and what examples are made of them."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from manyheads.config.choice import Configurable
from manyheads.config.corpora import Reading
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.columns import LABEL, SOURCE, TARGET, TEXT, Role, Side
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import placed_rows
from manyheads.data.corpora.tagged_words import TAGS, WORDS
from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.tokenizers.base import UNK, Frame, Tokenizer
from manyheads.errors import UserError

_COMMON_ROLES = {role.name: role for role in (SOURCE, TARGET, TEXT, LABEL, WORDS, TAGS)}


class Nouns(NamedTuple):
    """What messages call the things of a task."""

    row: str = "sentence"  # of a file
    example: str = "example"  # in training
    input: str = "input"
    answer: str = "prediction"


class TaskData(Configurable):
    """Says which columns a task reads, and turns their rows into examples."""

    roles: ClassVar[tuple[Role | str, ...]]  # of a file's columns. A name stands for a common role, or for a heading
    inputs: ClassVar[int] = 1  # how many of those are the input, which a row holds with tabs between them
    training_columns: ClassVar[tuple[str, ...]] = ()  # of numbers, which only training corpora have and a loss reads
    target_is_text: ClassVar[bool] = False  # and not labels; then further columns are further references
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
        self.data, self.settings = data, settings

    @classmethod
    def columns(cls) -> list[Role]:
        """Return the roles of the columns that every corpus of this task has."""
        roles = [role if isinstance(role, Role) else _COMMON_ROLES.get(role) or Role(role) for role in cls.roles]
        return [replace(role, is_input=number < cls.inputs) for number, role in enumerate(roles)]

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

    def with_numbers(self, examples: Examples, pairs: Sequence[Pair]) -> Examples:
        """Give each example, of which there is one for each pair, an array for each of the `training_columns`."""
        arrays = {
            name: Sentences.from_numbers([[float(pair.further[place])] for pair in pairs])
            for place, name in enumerate(self.training_columns)
        }
        return examples.with_arrays(**arrays)

    def with_vocabulary(self, tokenizer_file: Path, labels: Sequence[str], max_length: int) -> Self:
        task = copy.copy(self)
        task.tokenizer = self.data.vocab_type.build(tokenizer_file, self.keeps_spacing)
        task.labels, task.max_length = labels, max_length
        task.label_ids = {label: id_ for id_, label in enumerate(labels)}
        return task

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        """For text in these languages, which a multilingual import has to be told."""
        task = copy.copy(self)
        task.tokenizer = self.tokenizer.between(source_lang, target_lang)
        task.languages = (source_lang, target_lang)
        return task

    @property
    def usual_ratio(self) -> float:
        """How many tokens a usual target of these languages has for each of its source's."""
        given = self.data.length_ratio
        return self.usual_ratios.get(self.languages, 1.0) if given == "auto" else given

    @property
    def frame(self) -> Frame:
        return self.tokenizer.frame("source")

    @property
    def room(self) -> int:
        """For a source's own tokens."""
        return max(self.max_length - self.frame.size, 1)

    def read(self, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        return in_range(chain.from_iterable(placed_rows(file, sides, reading, keep_all) for file in files), reading)

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """The row as it is kept: an input and its target. `labels` are those that it may have, if known yet."""
        return tuple(map(single_spaced, row))

    def labels_in(self, target: str) -> Iterable[str]:
        return ()

    def label_list(self, found: Counter[str]) -> list[str]:
        """From how often each is in the training data."""
        return []

    def sentences(self, source: str, target: str) -> Iterable[str]:
        """To learn the vocabulary from. SentencePiece passes over long ones."""
        return re.findall(r".{1,1000}(?!\S)|.{1,1000}", source)

    def encode(self, rows: Sequence[Row]) -> Examples:
        """Every row, cut or divided to fit in `max_length`."""
        raise NotImplementedError

    def by_word(self, sentences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Each word's pieces, of which it has one at least."""
        pieces = iter(self.tokenizer.encode_words([word for words in sentences for word in words]))
        return [[ids or [UNK] for ids in islice(pieces, len(words))] for words in sentences]

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Some rows of one corpus, without those that their tokens rule out."""
        return self.with_numbers(self.encode([pair.row for pair in pairs]), pairs)

    def varied(self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None) -> Examples:
        """Stored examples as one epoch sees them."""
        return dropout.apply_to_source(examples, rng) if dropout else examples

    def targets_an_epoch(self, source_tokens: int, target_tokens: int) -> int:
        """From the counts that are stored."""
        return target_tokens

    def for_scoring(self, rows: Sequence[Row]) -> Examples:
        """The same each time."""
        return self.varied(self.encode(rows), np.random.default_rng(0), None)


def task_of(data: DataSpec) -> Any:
    return data.task.build(data)


def in_range(rows: Iterable[Placed], reading: Reading) -> Iterator[Placed]:
    """Those that the corpus's `rows` names."""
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
