"""Tagging: a label for each word, from the encoder's output over its pieces."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.inputs import Place, Row
from manyheads.data.corpora.tagged_words import TAGS, WORDS
from manyheads.data.examples import Examples, Labelled
from manyheads.data.task_data import Nouns
from manyheads.errors import UserError
from manyheads.tasks.base import Prediction
from manyheads.tasks.labelling import Labelling, unknown_label

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble


class Tagging(Labelling):
    roles = (WORDS, TAGS)
    nouns = Nouns(example="sentence")
    metrics = ("tags",)

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        words, tags = (column.split() for column in row[:2])
        if len(words) != len(tags):
            raise UserError(f"{place} has {len(words)} words but {len(tags)} tags")
        for number, tag in enumerate(tags):
            if labels is not None and tag not in labels:
                raise unknown_label(tag, place.of_word(number), labels)
        return " ".join(words), " ".join(tags)

    def labels_in(self, target: str) -> Iterable[str]:
        return target.split()

    def encode(self, rows: Sequence[Row]) -> Examples:
        """A long sentence is divided between words, so that every word has its tag."""
        parts: list[Labelled] = []
        room, first = self.room, len(self.frame.before)
        for words, (_, tags) in zip(self.by_word([words.split() for words, _ in rows]), rows, strict=True):
            given = iter(tags.split())
            for number, ids in enumerate(ids[:room] for ids in words):
                if not number or len(parts[-1][0]) + len(ids) > room:
                    parts.append(([], []))
                source, spans = parts[-1]
                start = first + len(source)
                spans.append((self.label_ids.get(next(given, ""), 0), start, start + len(ids)))
                source += ids
        return Examples.from_labelled(parts, self.frame)

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        model.warn_of_unknown(lines, first_line)
        best, scores = model.choose(self.encode([(line, "") for line in lines]), decode)
        coming = zip(best.tolist(), scores.tolist(), strict=True)
        sentences = (list(islice(coming, len(line.split()))) for line in lines)
        return [
            Prediction(" ".join(self.labels[tag] for tag, _ in words), sum(score for _, score in words))
            for words in sentences
        ]
