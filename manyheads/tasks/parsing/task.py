"""Trees as examples, and sentences to trees."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from manyheads.config.corpora import Reading
from manyheads.config.decode import DecodeConfig
from manyheads.config.resolved import ModelSpec, WordMarks
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import Input, Placed, Row
from manyheads.data.corpora.tagged_words import TAGS, WORDS
from manyheads.data.corpora.trees import CLOSE, bracketed, escaped, is_open
from manyheads.data.examples import Examples
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.task_data import Nouns
from manyheads.data.tokenizers.base import EOS, UNK
from manyheads.tasks.base import BLANK, Prediction, Task

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble

SPECIAL_SYMBOLS = ("< pad >", "< unknown >", "< start >", "< end >")  # a tree's own have no spaces


class Parsing(Task):
    """The decoder has a vocabulary of its own: a symbol for each label and tag, and one that closes any bracket."""

    roles = (WORDS, TAGS)
    stacks = ("encoder", "decoder")
    nouns = Nouns(example="tree")
    metrics = ("brackets",)
    reads_one_file = has_labels = True
    accepts = {"data.subword_dropout", "model.word_positions"}
    defaults = {"decode": {"max_extra_tokens": 300}}

    def read(self, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        return super().read(files, sides, reading.model_copy(update={"format": "trees"}), keep_all)

    def labels_in(self, target: str) -> Iterable[str]:
        return target.split()

    def label_list(self, found: Counter[str]) -> list[str]:
        return [*SPECIAL_SYMBOLS, CLOSE, *sorted(found.keys() - {CLOSE})]

    def encode(self, rows: Sequence[Row]) -> Examples:
        return self._cut(rows, self.max_length - 1)

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        examples = self._cut([pair.row for pair in pairs], self.max_length)
        return report.without({"too_long": examples.lengths.max(axis=1) > self.max_length}, examples, pairs)

    def _cut(self, rows: Sequence[Row], most: int) -> Examples:
        by_word = self.by_word([words.split() for words, _ in rows])
        sources = [[id_ for ids in words for id_ in ids] for words in by_word]
        targets = [[self.label_ids.get(symbol, UNK) for symbol in symbols.split()] for _, symbols in rows]
        return Examples.from_ids([ids[:most] for ids in sources], [ids[:most] for ids in targets])

    def resolve(self, model: ModelSpec, tokenizer_file: Path, labels: Sequence[str]) -> ModelSpec:
        """Tell positions that count words which pieces begin a word, and which symbols use one up."""
        if not model.word_positions:
            return model
        pieces = self.data.vocab_type.build(tokenizer_file, self.keeps_spacing).ordinary_pieces()
        starts = (id_ for id_, piece in enumerate(pieces) if id_ == EOS or piece.startswith("\u2581"))
        tags = (id_ for id_, label in enumerate(labels) if not (id_ <= EOS or label == CLOSE or is_open(label)))
        return model.model_copy(update={"word_marks": WordMarks(tuple(starts), tuple(tags))})

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        from manyheads.tasks.parsing.search import parse

        model.warn_of_unknown(lines, first_line)
        sentences = [escaped(line).split() for line in lines]
        return [
            Prediction(bracketed(words, symbols), score) if words else BLANK
            for words, (symbols, score) in zip(
                sentences, parse(self, model, sentences, decode, first_line), strict=True
            )
        ]

    def references(self, row: Row) -> Sequence[str]:
        return [bracketed(row[0].split(), row[1].split())]
