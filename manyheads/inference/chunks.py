"""A command's input, a chunk of items at a time."""

import os
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from multiprocessing.connection import Connection
from queue import Empty, Queue

from manyheads.data.corpora.text import lines_as_they_come

_PATIENCE_SECONDS = 1.0

Read = Callable[[int, int], Iterator[list]]  # from the items to skip and the most in a chunk, to the chunks


def in_chunks(read: Callable[[], Iterator], skip: int, size: int) -> Iterator[list]:
    """Yield the items of `read()` in lists of up to `size`, leaving out the first `skip` items."""
    items = islice(read(), skip, None)
    while chunk := list(islice(items, size)):
        yield chunk


def as_it_comes(pipe: Connection, origin: object, _skip: int, size: int) -> Iterator[list[str]]:
    """Yield a pipe's lines as soon as they come, in lists of up to `size`. `origin` names the pipe in errors.

    While no lines come, empty chunks keep the ranks from taking the wait for a hang.
    """
    arrivals: Queue[list[str] | Exception | None] = Queue(maxsize=2)

    def listen() -> None:
        try:
            for lines in lines_as_they_come(os.fdopen(os.dup(pipe.fileno()), "rb"), origin):
                for start in range(0, len(lines), size):
                    arrivals.put(lines[start : start + size])
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            arrival = arrivals.get(timeout=_PATIENCE_SECONDS)
        except Empty:
            arrival = []
        if isinstance(arrival, Exception):
            raise arrival
        if arrival is None:
            return
        yield arrival
