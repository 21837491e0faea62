"""The callback's interface."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from manyheads.config.choice import Configurable

if TYPE_CHECKING:  # reading a config imports its callbacks, and should not bring in DeepSpeed
    from manyheads.training.trainer import Trainer
    from manyheads.training.validation import Samples


class Recovery(NamedTuple):
    """One time that a run went on after a fault."""

    number: int  # from 1, over the whole run
    fault: str
    loss: float  # of the step that it went on from


class Callback(Configurable):
    """The base class of what is told of a run's events. Override the methods for those that matter.

    Every rank has one, and gets every event. Write files only if `self.is_main`.
    """

    def __init__(self, trainer: "Trainer", settings: Any = None) -> None:
        """Keep the trainer and the settings. The model is built but not yet loaded.

        This is the place to register hooks on `trainer.model`.
        """
        self.trainer = trainer
        self.settings = settings
        self.is_main = trainer.grid.is_main

    def on_start(self, step: int) -> None:
        """Act before the first step. The weights are those after `step`, which is 0 unless the run resumes."""

    def before_step(self, step: int) -> None:
        """Act before the passes of this step."""

    def after_update(self, step: int) -> None:
        """Act after a step, applied or skipped. Change the weights here, before they are validated or saved."""

    def after_rollback(self, step: int) -> None:
        """Act once the weights are an earlier checkpoint's again. Training goes on after `step`."""

    def after_recovery(self, step: int, recovery: Recovery) -> None:
        """Act after `on_start`, if the run goes on from `step` because of a fault."""

    def on_validation(self, step: int, metrics: dict[str, float], samples: "Samples") -> None:
        """Act on a validation's metrics and samples, before `on_step` of the same step."""

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        """Act after a step and its validation. `metrics` is empty unless the step is logged; add to it to log more.

        A fine-tuned run first validates the weights that it starts from, as step 0.
        """

    def on_save(self, step: int, folder: Path) -> None:
        """Act on a checkpoint that is now whole.

        This runs in the thread that wrote it, so it must not exchange with other ranks.
        """

    def close(self) -> None:
        """Release what the callback holds. This is called however the training ended, once `on_start` has run."""
