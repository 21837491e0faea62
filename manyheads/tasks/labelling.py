"""The base of tasks in which an encoder chooses among labels that the data shows."""

import logging
from collections import Counter
from collections.abc import Collection

from manyheads.errors import UserError
from manyheads.tasks.base import Task

log = logging.getLogger(__name__)

_FEW_LABELS = 12


class Labelling(Task):
    """A task whose outputs are labels: those of `data.labels`, or else those of the training data."""

    has_labels = True
    accepts = {"data.subword_dropout", "data.labels"}

    def label_list(self, found: Counter[str]) -> list[str]:
        """Return the training data's labels in sorted order, and warn of or refuse those that come only once.

        Labels that come once are the sign of a wrong column, or of a header that was taken for a row.
        """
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


def _some(labels: Collection[str]) -> str:
    """Return the first few labels in sorted order, for a message."""
    return ", ".join(sorted(labels)[:_FEW_LABELS]) + (", ..." if len(labels) > _FEW_LABELS else "")


def unknown_label(label: str, where: str, labels: frozenset[str]) -> UserError:
    """Return the error for a label that is not among `labels`. `where` names its place in a file."""
    return UserError(
        f"{where}: the label {label[:60]!r} is unknown. The labels are those of data.labels, or else of the "
        f"training data: {_some(labels)}"
    )
