"""How far a run has come: all that a checkpoint holds besides tensors."""

import math
from pathlib import Path

from pydantic import BaseModel

from manyheads.config.schema import Precision, TrainConfig
from manyheads.config.tasks import LOWER_IS_BETTER
from manyheads.files import Record

PROGRESS_FILE = "progress.json"


class Validation(BaseModel, ser_json_inf_nan="constants"):
    step: int
    loss: float
    scores: dict[str, float] = {}


class Progress(Record):
    data_fingerprint: str
    step: int = 0
    position: int = 0  # examples consumed
    adam_steps: int = 0  # skipped steps do not count
    precision: Precision = "fp32"  # of the last step; where it was not recorded, what `auto` then meant on a CPU
    skipped_in_a_row: int = 0
    loss_scale: dict[str, float] = {}
    validations: list[Validation] = []
    scheduled: bool = False  # saved at an interval of the config, and not because the run stopped here

    @classmethod
    def of(cls, checkpoint: Path) -> "Progress":
        return cls.read(checkpoint / PROGRESS_FILE)

    def ranked_steps(self, by: str) -> list[int]:
        """The validated steps, best first. The loss settles a tie, as when BLEU is still zero."""

        def badness(validation: Validation) -> tuple[float, ...]:
            found = (validation.scores.get(by, math.nan) * (1 if by in LOWER_IS_BETTER else -1), validation.loss)
            return tuple(value if math.isfinite(value) else math.inf for value in found)

        return [validation.step for validation in sorted(self.validations, key=badness)]

    def is_out_of_patience(self, train: TrainConfig) -> bool:
        if not (train.patience and self.validations):
            return False
        best = self.ranked_steps(train.best_by)[0]
        return sum(validation.step > best for validation in self.validations) >= train.patience

    def is_finished(self, train: TrainConfig) -> bool:
        return self.step >= train.steps or self.is_out_of_patience(train)
