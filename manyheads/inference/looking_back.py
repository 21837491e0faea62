"""Each item of an input with those before it, for a model that translates with context.

So an item's translation does not depend on where the input was cut into chunks, dealt to ranks, or resumed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from manyheads.documents.passages import Passage
from manyheads.inference.chunks import Read


class Following(NamedTuple):
    """A line or a passage, with the last few before it."""

    item: Any
    before: tuple


def looking_back(read: Read, count: int, skip: int, size: int) -> Iterator[list[Following]]:
    """Yield what `read` does, each item with enough of those before it to have `count` sentences, if there are any."""
    before: tuple = ()
    for chunk in read(0, size):
        items = []
        for item in chunk:
            items.append(Following(item, before))
            if _tells_more(item, before):
                before = (*before, item)[-2 * count :]  # every other one may be a blank line
        if len(items) > skip or not items:
            yield items[skip:]
        skip = max(skip - len(items), 0)


def _tells_more(item: str | Passage, before: tuple) -> bool:
    """Return whether an item has text, or is the blank line that ends a paragraph."""
    if isinstance(item, Passage):
        return any(item.segments())
    return bool(item.strip() or (before and before[-1].strip()))
