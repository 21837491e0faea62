"""Build the next items of an iterator while the current one is in use."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from manyheads.errors import Failure

Item = TypeVar("Item")


def prefetch(
    endless: Iterator[Item], ahead: int = 2, start_thread: Callable[[], None] | None = None
) -> Generator[Item, None, None]:
    """Yield the items of `endless` in order, while a thread builds the next `ahead` of them.

    An error is raised in the place of the item that it spoilt. The thread calls `start_thread` first.
    """
    with ThreadPoolExecutor(1, "prefetch", start_thread) as worker:
        coming = deque(worker.submit(endless.__next__) for _ in range(ahead))
        while True:
            coming.append(worker.submit(endless.__next__))
            yield coming.popleft().result()


class Lookahead(Iterator[Item]):
    """An endless iterator that can be asked whether its next item cannot be read."""

    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._items = items
        self._fetched: list[Item] = []

    def __next__(self) -> Item:
        return self._fetched.pop() if self._fetched else next(self._items)

    def close(self) -> None:
        """End the iterator, and wait for the items that are being built."""
        self._items.close()

    def coming_error(self) -> Exception | None:
        """Fetch the next item and keep it for `next`. Return the error if it cannot be read, or else None."""
        try:
            self._fetched = [next(self)]
        except (Failure, OSError) as error:
            return error
        return None
