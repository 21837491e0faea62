"""A profiler trace of the steps in `train.profile`, from the first rank of each stage."""

import logging
from contextlib import ExitStack
from typing import Any

import torch

from manyheads.training.callbacks.base import Callback

log = logging.getLogger(__name__)


class Profiler(Callback):
    """The callback that traces the steps of `train.profile`, and writes the trace into the run's `logs` folder."""

    def on_start(self, step: int) -> None:
        config = self.trainer.config
        grid = self.trainer.grid
        first, last = config.train.profile or (0, -1)
        self._steps = range(first, last + 1) if grid.gradients.rank == grid.tensor.rank == 0 else range(0)
        self._file = config.run_dir / "logs" / f"profile-steps-{first}-{last}-rank-{grid.world.rank}.json"
        self._profile: Any = None
        self._in_step = ExitStack()

    def before_step(self, step: int) -> None:
        if step in self._steps:
            if self._profile is None:
                self._profile = torch.profiler.profile(record_shapes=True)
                self._profile.start()
            self._in_step.enter_context(torch.profiler.record_function(f"step {step}"))

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        self._in_step.close()
        if step + 1 == self._steps.stop:
            self.close()

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._file))
            self._profile = None
            log.info("Wrote the profile %s", self._file)
