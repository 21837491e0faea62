"""Labels for an encoder's input: one for a text, or one for each word."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from manyheads.data.corpora.inputs import Place, Row
from manyheads.data.examples import Examples, Labelled
from manyheads.data.tasks.base import Task
from manyheads.errors import UserError

log = logging.getLogger(__name__)

_FEW_LABELS = 12


class _Labelling(Task):
    @classmethod
    def label_list(cls, found: Counter[str]) -> list[str]:
        """Labels that come once are the sign of a wrong column, or of a header that was taken for a row."""
        once = [label for label, count in found.items() if count == 1]
        if len(once) > max(found.total() / 2, _FEW_LABELS):
            raise UserError(
                f"data.train has {len(once):,} labels that come once each, such as {once[0][:60]!r}. "
                "Set `columns` to the text's and then the label's; or if these are right, list them as data.labels"
            )
        if once:
            log.warning("%d of the labels come only once, such as %r. Is that a header?", len(once), once[0][:60])
        log.info("Found %d labels: %s", len(found), _some(found))
        return sorted(found)


class Classification(_Labelling):
    roles = ("text", "label")

    @classmethod
    def checked(cls, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        text, label = super().checked(place, row[:2], labels)
        if labels is not None and label and label not in labels:
            raise _unknown(label, str(place), labels)
        return text, label

    @classmethod
    def labels_in(cls, target: str) -> Iterable[str]:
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

    def for_scoring(self, rows: Sequence[Row], mask_rate: float) -> Examples:
        return self.encode([row for row in rows if row[1]])


class Tagging(_Labelling):
    roles = ("words", "tags")
    unit = "sentence"

    @classmethod
    def checked(cls, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        words, tags = (column.split() for column in row[:2])
        if len(words) != len(tags):
            raise UserError(f"{place} has {len(words)} words but {len(tags)} tags")
        for number, tag in enumerate(tags):
            if labels is not None and tag not in labels:
                raise _unknown(tag, place.of_word(number), labels)
        return " ".join(words), " ".join(tags)

    @classmethod
    def labels_in(cls, target: str) -> Iterable[str]:
        return target.split()

    def encode(self, rows: Sequence[Row]) -> Examples:
        """A long sentence is divided between words, so that every word has its tag."""
        parts: list[Labelled] = []
        room = self.max_length - 1
        for words, (_, tags) in zip(self.by_word([words.split() for words, _ in rows]), rows, strict=True):
            given = iter(tags.split())
            for number, ids in enumerate(ids[:room] for ids in words):
                if not number or len(parts[-1][0]) + len(ids) > room:
                    parts.append(([], []))
                source, spans = parts[-1]
                spans.append((self.label_ids.get(next(given, ""), 0), len(source), len(source) + len(ids)))
                source += ids
        return Examples.from_labelled(parts)


def _some(labels: Collection[str]) -> str:
    return ", ".join(sorted(labels)[:_FEW_LABELS]) + ", ..." * (len(labels) > _FEW_LABELS)


def _unknown(label: str, where: str, labels: frozenset[str]) -> UserError:
    return UserError(
        f"{where}: the label {label[:60]!r} is unknown. The labels are those of data.labels, or else of the "
        f"training data: {_some(labels)}"
    )
