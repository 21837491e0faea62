"""Where a step's examples come from. By default they are the stored ones, and `rollouts.py` samples them."""

from typing import TYPE_CHECKING, NamedTuple

from manyheads.config.schema import Config
from manyheads.config.train import TrainConfig
from manyheads.data.loader.stream import StepData
from manyheads.model.batch import Batch
from manyheads.model.static_batch import StaticBatch

if TYPE_CHECKING:
    from manyheads.training.trainer import Trainer


class Step(NamedTuple):
    """One step's micro-batches for this rank, on the device, and the step's place in the run."""

    number: int
    batches: list[Batch | StaticBatch]
    target_tokens: int  # over all ranks
    next_position: int
    epoch: float = 0
    config: Config | None = None  # of its phase
    stored: StepData | None = None  # what its batches are yet to be made from, if they depend on the weights


class StepSource:
    """The maker of a step's batches from its stored examples. This one takes them as they are."""

    shown = ""  # some of the latest step's examples as text, if they are worth a look

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    def stored_tokens(self, train: TrainConfig) -> int:
        """Return the most tokens in one part of the stored examples that a rank is handed."""
        return train.micro_batch_tokens

    def ahead(self, step: Step, data: StepData) -> Step:
        """Return the step with all that can be made before the steps before it are done. This runs in a thread."""
        return step._replace(batches=[self.trainer.batch(one, step.number, data.counts) for one in data.micro_batches])

    def completed(self, step: Step) -> Step:
        """Return the step with its batches, now that the weights are those it trains. Every rank must call this."""
        return step
