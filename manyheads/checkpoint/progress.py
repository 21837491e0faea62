"""How far a run has come: all that a checkpoint holds besides tensors."""

import math
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from manyheads.config.schema import TrainConfig
from manyheads.files import Record

PROGRESS_FILE = "progress.json"


class Validation(BaseModel, ser_json_inf_nan="constants"):
    step: int
    loss: float
    bleu: float | None = None
    chrf: float | None = None


class Progress(Record):
    data_fingerprint: str
    step: int = 0
    position: int = 0  # examples consumed
    adam_steps: int = 0  # skipped steps do not count
    skipped_in_a_row: int = 0
    loss_scale: dict[str, float] = {}
    validations: list[Validation] = []
    scheduled: bool = False  # saved at an interval of the config, and not because the run stopped here

    @classmethod
    def of(cls, checkpoint: Path) -> "Progress":
        return cls.read(checkpoint / PROGRESS_FILE)

    def ranked_steps(self, by: Literal["bleu", "loss"]) -> list[int]:
        """The validated steps, best first. The loss settles a tie in BLEU, as when it is still zero."""

        def badness(validation: Validation) -> tuple[float, float]:
            loss = validation.loss if math.isfinite(validation.loss) else math.inf
            return -(validation.bleu or 0) if by == "bleu" else 0, loss

        return [validation.step for validation in sorted(self.validations, key=badness)]

    def is_out_of_patience(self, train: TrainConfig) -> bool:
        if not (train.patience and self.validations):
            return False
        best = self.ranked_steps(train.best_by)[0]
        return sum(validation.step > best for validation in self.validations) >= train.patience

    def is_finished(self, train: TrainConfig) -> bool:
        return self.step >= train.steps or self.is_out_of_patience(train)
