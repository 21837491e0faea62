"""The base of tasks that write a text for a text, with an encoder and a decoder."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.columns import SOURCE, TARGET, Role
from manyheads.data.corpora.inputs import Row
from manyheads.data.examples import Examples
from manyheads.data.links import with_token_links
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.task_data import Nouns
from manyheads.data.tokenizers.base import with_prefix
from manyheads.tasks.base import Prediction, Task

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble

_SHORTEST_FOR_RATIO = 5  # tokens: "Hi." may well take four times as many in another language


class SequenceToSequence(Task):
    """A task in which an encoder reads a source text and a decoder writes a target text."""

    stacks = ("encoder", "decoder")
    roles: ClassVar[tuple[Role | str, ...]] = (SOURCE, TARGET)
    target_is_text = True
    nouns = Nouns(example="pair")
    accepts = {"data.subword_dropout", "data.prefix", "tag", "synthetic"}
    metrics: ClassVar[tuple[str, ...]] = ("bleu", "chrf")

    def sentences(self, source: str, target: str) -> Iterable[str]:
        return source, target

    def encode(self, rows: Sequence[Row]) -> Examples:
        return Examples.from_pairs(rows, self.tokenizer, self.max_length)

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Return the pairs' examples, less those that are empty, too long, or too unequal in length."""
        tokenizer = self.tokenizer
        examples = Examples.from_pairs([(with_prefix(prefix, pair.source), pair.target) for pair in pairs], tokenizer)
        text_lengths = examples.lengths - Examples.from_pairs([(prefix, "")], tokenizer).lengths  # less prefix, frames
        usual = np.array([1, self.usual_ratio])  # of the source and the target
        allowed = (self.data.clean.max_ratio or np.inf) * np.maximum(text_lengths, _SHORTEST_FOR_RATIO) / usual
        faults = {
            "empty": text_lengths.min(axis=1) <= 0,
            "too_long": examples.lengths.max(axis=1) > self.max_length,
            "ratio": (text_lengths / usual > allowed[:, ::-1]).any(axis=1),
        }
        if self.data.has_alignments:
            examples = with_token_links(examples, pairs, prefix, tokenizer)
        return report.without(faults, self.with_numbers(examples, pairs), pairs)

    def varied(self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None) -> Examples:
        return dropout.apply(examples, rng) if dropout else examples

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        return [Prediction(*best) for (best,) in model.translate(lines, decode, 1, first_line)]
