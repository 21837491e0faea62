"""The tasks of the encoder-decoder: translation, and parsing as translation into a tree's symbols."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from manyheads.config.corpora import Reading
from manyheads.config.schema import DataConfig
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import Input, Placed, Row
from manyheads.data.corpora.trees import CLOSE, is_open
from manyheads.data.examples import Examples
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.tasks.base import Task
from manyheads.data.tokenizers.sentence_piece import EOS, UNK, ordinary_pieces, with_prefix

_SHORTEST_FOR_RATIO = 5  # tokens: "Hi." may well take four times as many in another language
SPECIAL_SYMBOLS = ("< pad >", "< unknown >", "< start >", "< end >")  # a tree's own have no spaces


class Translation(Task):
    roles = ("source", "target")
    text_columns = None
    unit = "pair"

    @classmethod
    def sentences(cls, source: str, target: str) -> Iterable[str]:
        return source, target

    def encode(self, rows: Sequence[Row]) -> Examples:
        sides = (self.tokenizer.encode([row[side] for row in rows]) for side in (0, 1))
        return Examples.from_ids(*([ids[: self.max_length - 1] for ids in side] for side in sides))

    def for_training(self, pairs: list[Pair], prefix: str, data: DataConfig, report: Report) -> Examples:
        sources = self.tokenizer.encode([with_prefix(prefix, pair.source) for pair in pairs])
        examples = Examples.from_ids(sources, self.tokenizer.encode([pair.target for pair in pairs]))
        own = examples.lengths - [len(self.tokenizer.encode([prefix])[0]) + 1, 1]  # less the prefix and end token
        shorter, longer = own.min(axis=1), own.max(axis=1)
        faults = {
            "empty": shorter <= 0,
            "too_long": examples.lengths.max(axis=1) > self.max_length,
            "ratio": longer > (data.clean.max_ratio or np.inf) * np.maximum(shorter, _SHORTEST_FOR_RATIO),
        }
        return _without(faults, examples, pairs, report)

    def varied(
        self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None, mask_rate: float
    ) -> Examples:
        return dropout.apply(examples, rng) if dropout else examples


class Parsing(Task):
    """The decoder has a vocabulary of its own: a symbol for each label and tag, and one that closes any bracket."""

    roles = ("words", "tags")
    unit = "tree"

    @classmethod
    def read(cls, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        return super().read(files, sides, reading.model_copy(update={"format": "trees"}), keep_all)

    @classmethod
    def labels_in(cls, target: str) -> Iterable[str]:
        return target.split()

    @classmethod
    def label_list(cls, found: Counter[str]) -> list[str]:
        return [*SPECIAL_SYMBOLS, CLOSE, *sorted(found.keys() - {CLOSE})]

    def encode(self, rows: Sequence[Row]) -> Examples:
        return self._cut(rows, self.max_length - 1)

    def for_training(self, pairs: list[Pair], prefix: str, data: DataConfig, report: Report) -> Examples:
        examples = self._cut([pair[1:] for pair in pairs], self.max_length)
        return _without({"too_long": examples.lengths.max(axis=1) > self.max_length}, examples, pairs, report)

    def _cut(self, rows: Sequence[Row], most: int) -> Examples:
        by_word = self.by_word([words.split() for words, _ in rows])
        sources = [[id_ for ids in words for id_ in ids] for words in by_word]
        targets = [[self.label_ids.get(symbol, UNK) for symbol in symbols.split()] for _, symbols in rows]
        return Examples.from_ids([ids[:most] for ids in sources], [ids[:most] for ids in targets])


def word_marks(tokenizer_file: Path, labels: Sequence[str]) -> dict[str, np.ndarray]:
    """For `model.word_positions`, by id: the pieces that begin a word, and the symbols that use one up."""
    starts = [id_ == EOS or piece.startswith("\u2581") for id_, piece in enumerate(ordinary_pieces(tokenizer_file))]
    tags = [not (id_ <= EOS or label == CLOSE or is_open(label)) for id_, label in enumerate(labels)]
    return {"source": np.array(starts, np.int64), "target": np.array(tags, np.int64)}


def _without(faults: dict[str, np.ndarray], examples: Examples, pairs: list[Pair], report: Report) -> Examples:
    kept = np.ones(len(pairs), bool)
    for reason, has_fault in faults.items():
        for pair in compress(pairs, has_fault & kept):
            report.drop(reason, pair)
        kept &= ~has_fault
    return examples.take(kept.nonzero()[0])
