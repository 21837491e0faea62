"""Summarisation, scored by ROUGE."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from manyheads.config.section import Section
from manyheads.data.corpora.columns import Role, alternatives, with_alternatives
from manyheads.data.corpora.inputs import Place, Row
from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.task_data import Nouns, TaskData
from manyheads.data.tokenizers.base import with_prefix
from manyheads.errors import UserError
from manyheads.tasks.sequence_to_sequence import SequenceToSequence

DOCUMENT = Role(
    "document", {"article", "story", "text", "source", "src", "dialogue", "content", "body", "input"}, "sentences"
)
SUMMARY = Role(
    "summary",
    {"summaries", "highlights", "headline", "target", "tgt", "tldr", "abstract", "reference", "output"},
    "alternatives",
)


class Summarisation(SequenceToSequence):
    """The task of writing a summary of a document. It learns from the first summary, and is scored against them all."""

    roles = (DOCUMENT, SUMMARY)
    command = "translate"
    default_prompt = "Summarise this text:\n{source}\n"
    metrics = ("rouge",)
    accepts = SequenceToSequence.accepts - {"synthetic"}
    nouns = Nouns(row="document", example="document", input="document", answer="summary")
    splits_sentences = False

    class Settings(Section):
        """How a summary that is a list is read."""

        lists: Literal["alternatives", "sentences"] | None = None  # what the items of a summary are

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        cells = map(single_spaced, row[1:]) if self.settings.lists == "sentences" else row[1:]
        return single_spaced(row[0]), with_alternatives(text for cell in cells for text in alternatives(cell))

    def references(self, row: Row) -> Sequence[str]:
        return alternatives(row[1])

    def sentences(self, source: str, target: str) -> Iterable[str]:
        return *TaskData.sentences(self, source, target), alternatives(target)[0]

    def encode(self, rows: Sequence[Row]) -> Examples:
        return super().encode([(row[0], alternatives(row[1])[0]) for row in rows])

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        """Return the pairs' examples, less those whose summary is too long.

        A long document is cut, where a translation's source would be left out.
        """
        if not self.settings.lists and any(len(alternatives(pair.target)) > 1 for pair in pairs):
            raise UserError(
                "some summaries of data.train are lists. Say what their items are, as in "
                "task: {name: summarisation, lists: sentences}, or else alternatives"
            )
        rows = [(with_prefix(prefix, pair.source), pair.target) for pair in pairs]
        for pair, ids in zip(pairs, self.tokenizer.encode([source for source, _ in rows]), strict=True):
            if len(ids) > self.room:
                report.harm("cut", pair, 1 - self.room / len(ids))
        summaries = self.tokenizer.encode_targets([alternatives(pair.target)[0] for pair in pairs])
        lengths = np.array([len(ids) for ids in summaries]) + self.tokenizer.frame("target").size
        examples = self.with_numbers(self.encode(rows), pairs)
        return report.without({"too_long": lengths > self.max_length}, examples, pairs)
