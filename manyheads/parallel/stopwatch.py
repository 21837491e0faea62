"""Where a rank's time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from manyheads.backends.generic import Backend


class Stopwatch:
    """Adds up time by name, as the device saw it. Only reading it waits for the device."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._backend.now()
        yield
        self._spans[name].append((start, self._backend.now()))

    def seconds(self, name: str) -> float:
        return sum(self._backend.seconds(*span) for span in self._spans[name])

    def reset(self, *names: str) -> None:
        for name in names:
            self._spans[name].clear()
