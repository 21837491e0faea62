"""How far a run has come: all that a checkpoint holds besides tensors."""

import math
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from manyheads.config.schema import Config
from manyheads.config.train import Precision
from manyheads.errors import Diverged
from manyheads.files import Record

PROGRESS_FILE = "progress.json"
RECENT_STEPS = 128  # against which a step is an outlier
FEWEST_RECENT_STEPS = 16  # before any step can be one
DIVERGENCE_ADVICE = "The checkpoints are intact. Try another train.precision, or a new run with a lower optimizer.lr"


class Validation(BaseModel, ser_json_inf_nan="constants"):
    """The loss and the scores on the validation data after one step."""

    step: int
    loss: float
    scores: dict[str, float] = {}


class Routes(BaseModel):
    """Which of a GPU's ways the run takes for each piece of work. Each way rounds differently."""

    setting: str = ""  # the device, the software and the layout that they were chosen for
    chosen: dict[str, str] = {}


class Progress(Record):
    """The content of `progress.json`: a run's step, its place in the data, and its history so far."""

    data_fingerprint: str
    teacher: str = ""  # the fingerprint of its weights
    start: str = ""  # likewise, of the weights of `train.init_from`
    step: int = 0
    position: int = 0  # examples consumed
    adam_steps: int = 0  # the updates of any optimizer: skipped steps do not count
    precision: Precision = "fp32"  # of the last step; where it was not recorded, what `auto` then meant on a CPU
    routes: Routes = Routes()
    skipped_in_a_row: int = 0
    loss: float = 0  # of the last step
    loss_scale: dict[str, float] = {}
    validations: list[Validation] = []
    recent: list[tuple[float, float]] = []  # the losses and gradient norms of the last steps that were applied
    # Of the checkpoints by `train.checkpoint_every`: the newest, and the newest whose weights went on to a good step.
    newest_saved: int = 0
    newest_sound: int = 0
    rollbacks: list[tuple[int, int]] = []  # the step whose weights were taken up again, and the step at which they were
    scheduled: bool = False  # saved at an interval of the config, and not because the run stopped here

    @classmethod
    def of(cls, checkpoint: Path) -> "Progress":
        """Read the progress that a checkpoint has recorded."""
        return cls.read(checkpoint / PROGRESS_FILE)

    def advance(self, position: int, loss: float, grad_norm: float, applied: bool) -> None:
        """Record one finished step, whether applied or skipped."""
        self.step += 1
        self.position = position
        self.loss = loss
        if applied:
            self.adam_steps += 1
            self.skipped_in_a_row = 0
            self.recent = [*self.recent, (loss, grad_norm)][-RECENT_STEPS:]
            self.newest_sound = self.newest_saved
        else:
            self.skipped_in_a_row += 1

    def outlier_limits(self, deviations: float | None) -> tuple[float, ...]:
        """Return the most that the next loss and gradient norm may be, or () if there is no limit."""
        if not deviations or len(self.recent) < FEWEST_RECENT_STEPS:
            return ()
        return tuple(np.mean(self.recent, axis=0) + deviations * np.std(self.recent, axis=0))

    def roll_back_to(self, sound: "Progress") -> None:
        """Record that the run has gone back to the weights of the checkpoint whose progress is `sound`.

        The step and the place in the data stay, so the data of the steps in between is passed over.
        """
        self.rollbacks.append((sound.step, self.step))
        self.adam_steps = sound.adam_steps
        self.loss = sound.loss
        self.recent = sound.recent
        self.skipped_in_a_row = 0
        self.newest_saved = sound.step
        self.validations = [validation for validation in self.validations if validation.step <= sound.step]

    def ranked_steps(self, config: Config, by: str | None = None) -> list[int]:
        """Return the validated steps, best first by the score `by`, which is by default the config's.

        The loss settles a tie, as when BLEU is still zero.
        """
        by = by or config.train.ranks_by
        sign = 1 if config.scores.get(by) else -1

        def badness(validation: Validation) -> tuple[float, ...]:
            keys = (validation.scores.get(by, math.nan) * sign, validation.loss)
            return tuple(value if math.isfinite(value) else math.inf for value in keys)

        return [validation.step for validation in sorted(self.validations, key=badness)]

    def is_out_of_patience(self, config: Config) -> bool:
        """Return whether `train.patience` validations have passed since the best one."""
        if not (config.train.patience and self.validations):
            return False
        best = self.ranked_steps(config)[0]
        by = config.train.ranks_by
        tries = [later for later in self.validations if later.step > best and by in ("loss", *later.scores)]
        return len(tries) >= config.train.patience

    def is_finished(self, config: Config) -> bool:
        """Return whether training is over: all its steps are taken, or it has stopped early."""
        return self.step >= config.train.steps or self.is_out_of_patience(config)

    @property
    def divergence(self) -> str | None:
        """The reason why a run that ends here has failed, or None if it has not."""
        steps = self.step - self.steps_given_up
        skipped = steps - self.adam_steps
        if 2 * skipped > steps:
            return f"{skipped:,} of its {steps:,} steps were skipped, as outliers or for gradients that were not finite"
        if self.step and not steps:
            return "it ended as it rolled back to its first weights"
        if not math.isfinite(self.loss):
            return f"the loss of step {self.step:,} is {self.loss}"
        if self.validations:
            last = self.validations[-1]
            if not math.isfinite(last.loss):
                return f"the validation loss of step {last.step:,} is {last.loss}"
        return None

    @property
    def steps_given_up(self) -> int:
        """The count of the steps that rollbacks have undone. A later one may go back over an earlier one's."""
        count = 0
        reached = 0
        for sound, resumed in sorted(self.rollbacks):
            count += max(resumed - max(sound, reached), 0)
            reached = max(reached, resumed)
        return count

    def check_has_not_diverged(self) -> None:
        """Raise `Diverged` if a run that ends here has diverged."""
        if self.divergence:
            raise Diverged(f"training has diverged: {self.divergence}. {DIVERGENCE_ADVICE}")
