"""Where a rank's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Adds up seconds by name. On a GPU they mean something only while `is_exact`, which costs a wait each time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_exact = False
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self.seconds[name] += self._now() - start

    def _now(self) -> float:
        if self.is_exact and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
