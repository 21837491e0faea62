"""Each item of an input with those before it, for a model that translates with context.

So an item's translation does not depend on where the input was cut into chunks, dealt to ranks, or resumed.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from manyheads.config.corpora import WithDocuments
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.documents import Documents
from manyheads.data.corpora.inputs import Input, Placed
from manyheads.data.corpora.rows import placed_rows
from manyheads.documents.passages import Passage
from manyheads.inference.chunks import Read


class Following(NamedTuple):
    """A line or a passage, with the last few before it in its document."""

    item: Any
    before: tuple
    document: int


class LookBack(NamedTuple):
    """How far back the items of an input look: for enough to have so many sentences, within any documents."""

    sentences: int
    documents: Documents | None = None

    def chunks(self, read: Read, skip: int, size: int) -> Iterator[list[Following]]:
        """Yield what `read` does, each item with those before it."""
        numbers = self.documents.numbers() if self.documents else repeat(0)
        before: tuple = ()
        latest = 0
        for chunk in read(0, size):
            items = []
            for item, document in zip(chunk, numbers, strict=False):
                before = before if document == latest else ()
                latest = document
                items.append(Following(item, before, document))
                if _tells_more(item, before):
                    before = (*before, item)[-2 * self.sentences :]  # every other one may be a blank line
            if len(items) > skip or not items:
                yield items[skip:]
            skip = max(skip - len(items), 0)
        if self.documents:
            next(numbers, None)  # which refuses a file of more ids than lines


def _tells_more(item: str | Passage, before: tuple) -> bool:
    """Return whether an item has text, or is the blank line that ends a paragraph."""
    if isinstance(item, Passage):
        return any(item.segments())
    return bool(item.strip() or (before and before[-1].strip()))


def documents_of_input(path: Path, side: Side, entry: WithDocuments) -> Documents:
    """Return the finder of the documents of a file whose rows are answered as lines."""
    id_files = [Input(entry.document_ids)] if isinstance(entry.document_ids, Path) else []
    return Documents("--input", entry, [[Input(path)]], id_files, [side], partial(_rows, path, entry))


def _rows(path: Path, entry: WithDocuments, sides: Sequence[Side]) -> Iterator[Placed]:
    return placed_rows(Input(path), sides, entry, keep_all=True)
