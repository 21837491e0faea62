"""Classification: one label for a text, from the encoder's output over all of it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.columns import LABEL, TEXT, Role
from manyheads.data.corpora.inputs import Place, Row
from manyheads.data.examples import Examples
from manyheads.data.prepare.report import Report
from manyheads.data.prepare.shuffle import Pair
from manyheads.tasks.base import BLANK, Prediction
from manyheads.tasks.heads import LABEL_FOR_TEXT, Head
from manyheads.tasks.labelling import Labelling, unknown_label

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble


class Classification(Labelling):
    roles: ClassVar[tuple[Role | str, ...]] = (TEXT, LABEL)
    metrics = ("labels",)

    @classmethod
    def head(cls) -> Head:
        return LABEL_FOR_TEXT

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        text, label = super().checked(place, row[:2], labels)
        if labels is not None and label and label not in labels:
            raise unknown_label(label, str(place), labels)
        return text, label

    def labels_in(self, target: str) -> Iterable[str]:
        return [target]

    def ids_of(self, inputs: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode(inputs)

    def encode(self, rows: Sequence[Row]) -> Examples:
        """A row to be predicted has no label, and gets the first."""
        return self._examples(self.ids_of([text for text, _ in rows]), [label for _, label in rows])

    def for_training(self, pairs: list[Pair], prefix: str, report: Report) -> Examples:
        texts = self.ids_of([pair.source for pair in pairs])
        for pair, ids in zip(pairs, texts, strict=True):
            if len(ids) > self.room:
                report.harm("cut", pair, 1 - self.room / len(ids))
        return self.with_numbers(self._examples(texts, [pair.target for pair in pairs]), pairs)

    def _examples(self, texts: list[list[int]], labels: list[str]) -> Examples:
        room, frame = self.room, self.frame
        labelled = (
            (ids[:room], [(self.label_ids.get(label, 0), 0, min(len(ids), room) + frame.size)])
            for ids, label in zip(texts, labels, strict=True)
        )
        return Examples.from_labelled(labelled, frame)

    def for_scoring(self, rows: Sequence[Row]) -> Examples:
        return self.encode([row for row in rows if row[1]])

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        model.warn_of_unknown(lines, first_line)
        texts = model.cut(self.ids_of(lines), first_line, self.room)
        best, scores = model.choose(self._examples(texts, [""] * len(lines)), decode)
        return [
            Prediction(self.labels[label], score) if line.strip() else BLANK
            for line, label, score in zip(lines, best.tolist(), scores.tolist(), strict=True)
        ]
