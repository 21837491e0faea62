"""Build the next items of an iterator while the current one is in use."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(endless: Iterator[Item], ahead: int = 2) -> Generator[Item, None, None]:
    """The same items in the same order. An error is raised in the place of the item that it spoilt."""
    with ThreadPoolExecutor(1, "prefetch") as worker:
        coming = deque(worker.submit(endless.__next__) for _ in range(ahead))
        while True:
            coming.append(worker.submit(endless.__next__))
            yield coming.popleft().result()
