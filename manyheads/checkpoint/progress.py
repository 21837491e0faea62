"""How far a run has come: all that a checkpoint holds besides tensors."""

import math
from pathlib import Path

from pydantic import BaseModel

from manyheads.config.schema import Config, Precision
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
    adam_steps: int = 0  # the updates of any optimizer: skipped steps do not count
    precision: Precision = "fp32"  # of the last step; where it was not recorded, what `auto` then meant on a CPU
    skipped_in_a_row: int = 0
    loss_scale: dict[str, float] = {}
    validations: list[Validation] = []
    scheduled: bool = False  # saved at an interval of the config, and not because the run stopped here

    @classmethod
    def of(cls, checkpoint: Path) -> "Progress":
        return cls.read(checkpoint / PROGRESS_FILE)

    def ranked_steps(self, config: Config) -> list[int]:
        """The validated steps, best first. The loss settles a tie, as when BLEU is still zero."""

        by = config.train.best_by
        sign = 1 if config.scores.get(by) else -1

        def badness(validation: Validation) -> tuple[float, ...]:
            found = (validation.scores.get(by, math.nan) * sign, validation.loss)
            return tuple(value if math.isfinite(value) else math.inf for value in found)

        return [validation.step for validation in sorted(self.validations, key=badness)]

    def is_out_of_patience(self, config: Config) -> bool:
        if not (config.train.patience and self.validations):
            return False
        best = self.ranked_steps(config)[0]
        return len([validation for validation in self.validations if validation.step > best]) >= config.train.patience

    def is_finished(self, config: Config) -> bool:
        return self.step >= config.train.steps or self.is_out_of_patience(config)
