"""A profiler trace of the steps in `train.profile`, from the first rank of each stage."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from manyheads.config.schema import Config
from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, config: Config, grid: Grid) -> None:
        first, last = config.train.profile or (0, -1)
        self._steps = range(first, last + 1) if grid.data.rank == grid.tensor.rank == 0 else range(0)
        self._file = config.run_dir / "logs" / f"profile-steps-{first}-{last}-rank-{grid.world.rank}.json"
        self._profile: Any = None

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number not in self._steps:
            yield
            return
        if self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        with torch.profiler.record_function(f"step {number}"):
            yield
        if number == self._steps[-1]:
            self.close()

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._file))
            self._profile = None
            log.info("Wrote the profile %s", self._file)
