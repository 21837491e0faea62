"""Where a rank's time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from manyheads.backends.generic import Backend


class Stopwatch:
    """Sums of time by name, as the device saw it. Only reading one waits for the device."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Add the time of the block, or of each call of a decorated function, to the sum of this name."""
        start = self._backend.now()
        yield
        self._spans[name].append((start, self._backend.now()))

    def seconds(self, name: str) -> float:
        """Return the time under this name since it was last reset."""
        return sum(self._backend.seconds(*span) for span in self._spans[name])

    def reset(self, *names: str) -> None:
        """Set the sums of these names to zero."""
        for name in names:
            self._spans[name].clear()
