"""Classification: one label for a text, from the mean of the encoder's output."""

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from manyheads.config.schema import DecodeConfig
from manyheads.data.corpora.inputs import Place, Row
from manyheads.data.examples import Examples
from manyheads.tasks.base import BLANK, Prediction
from manyheads.tasks.labelling import Labelling, unknown_label

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble

log = logging.getLogger(__name__)


class Classification(Labelling):
    roles = ("text", "label")
    metrics = ("labels",)

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        text, label = super().checked(place, row[:2], labels)
        if labels is not None and label and label not in labels:
            raise unknown_label(label, str(place), labels)
        return text, label

    def labels_in(self, target: str) -> Iterable[str]:
        return [target]

    def encode(self, rows: Sequence[Row]) -> Examples:
        """A row to be predicted has no label, and gets the first."""
        texts, room = self.tokenizer.encode([text for text, _ in rows]), self.max_length - 1
        if any(len(ids) > room for ids in texts):
            log.warning("Some texts are over data.max_length: only their first %d tokens are used", room)
        return Examples.from_labelled(
            (ids[:room], [(self.label_ids.get(label, 0), 0, min(len(ids), room) + 1)])
            for ids, (_, label) in zip(texts, rows, strict=True)
        )

    def for_scoring(self, rows: Sequence[Row]) -> Examples:
        return self.encode([row for row in rows if row[1]])

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        best, scores = model.choose(self.encode([(line, "") for line in lines]), decode)
        return [
            Prediction(self.labels[label], score) if line.strip() else BLANK
            for line, label, score in zip(lines, best.tolist(), scores.tolist(), strict=True)
        ]
