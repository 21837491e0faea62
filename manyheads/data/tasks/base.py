"""What every task does with data. Its class reads rows; an instance, which has a vocabulary, encodes them."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar

import numpy as np

from manyheads.config.corpora import Reading
from manyheads.config.schema import DataConfig
from manyheads.data.corpora.columns import Role, Side
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import placed_rows
from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.tokenizers.sentence_piece import UNK, Tokenizer
from manyheads.errors import UserError


class Task(ABC):
    roles: ClassVar[tuple[Role, ...]]  # of a row's columns
    text_columns: ClassVar[int | None] = 1  # how many of them are text, and not labels
    keeps_spacing: ClassVar[bool] = False
    always_varies: ClassVar[bool] = False  # from epoch to epoch, even with no subword dropout
    unit: ClassVar[str] = "example"

    def __init__(self, tokenizer: Path, labels: Sequence[str], max_length: int) -> None:
        self.tokenizer = Tokenizer(tokenizer, self.keeps_spacing)
        self.labels, self.max_length = labels, max_length
        self.label_ids = {label: id_ for id_, label in enumerate(labels)}

    @classmethod
    def read(cls, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        return in_range(chain.from_iterable(placed_rows(file, sides, reading, keep_all) for file in files), reading)

    @classmethod
    def checked(cls, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """The row as it is kept, or an error. `labels` are those that it may have, if they are known yet."""
        return tuple(map(single_spaced, row))

    @classmethod
    def labels_in(cls, target: str) -> Iterable[str]:
        return ()

    @classmethod
    def label_list(cls, found: Counter[str]) -> list[str]:
        """From how often each is in the training data."""
        return []

    @classmethod
    def sentences(cls, source: str, target: str) -> Iterable[str]:
        """To learn the vocabulary from. SentencePiece passes over long ones."""
        return re.findall(r".{1,1000}(?!\S)|.{1,1000}", source)

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> Examples:
        """Every row, cut or divided to fit in `max_length`."""

    def by_word(self, sentences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Each word's pieces, of which it has one at least."""
        pieces = iter(self.tokenizer.encode([word for words in sentences for word in words]))
        return [[ids or [UNK] for ids in islice(pieces, len(words))] for words in sentences]

    def for_training(self, pairs: list[Pair], prefix: str, data: DataConfig, report: Report) -> Examples:
        """Some rows of one corpus, without those that their tokens rule out."""
        return self.encode([pair[1:] for pair in pairs])

    def varied(
        self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None, mask_rate: float
    ) -> Examples:
        """Stored examples as one epoch sees them."""
        return dropout.apply_to_source(examples, rng) if dropout else examples

    def for_scoring(self, rows: Sequence[Row], mask_rate: float) -> Examples:
        """The same each time."""
        return self.varied(self.encode(rows), np.random.default_rng(0), None, mask_rate)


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
