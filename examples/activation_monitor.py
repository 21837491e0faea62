"""A callback: it logs the size of each feed-forward's output through a hook, and lists the checkpoints as they come.

manyheads run quickstart train.callbacks=examples.activation_monitor:ActivationMonitor
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

import manyheads


class ActivationMonitor(manyheads.Callback):
    class Settings(manyheads.Settings):
        file: str = "saved.txt"  # in the run folder

    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        for module in trainer.model.modules():  # this rank's part of the model
            if isinstance(module, manyheads.FeedForward):
                module.register_forward_hook(self._measure)

    def _measure(self, module: nn.Module, arguments: tuple[Tensor, manyheads.Tokens], output: Tensor) -> None:
        _, tokens = arguments
        tokens.log("activation_rms", output.detach().float().square().mean(1).sqrt())

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        """Every rank sees the metrics of all the stages."""
        if sizes := [value for tag, value in metrics.items() if tag.startswith("activation_rms/")]:
            metrics["train/largest_activation"] = max(sizes)

    def on_save(self, step: int, folder: Path) -> None:
        if self.is_main:
            with (self.trainer.config.run_dir / self.settings.file).open("a") as file:
                file.write(f"{folder.name}\n")
