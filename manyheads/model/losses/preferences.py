"""Losses that teach a model to prefer one text to another. Each example is a group of the chosen and the rejected."""

from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.choice import LearnsFrom
from manyheads.config.policy import setting
from manyheads.config.schema import Config
from manyheads.config.section import Section
from manyheads.data.examples import REFERENCE, Examples, Sentences
from manyheads.errors import UserError
from manyheads.model.losses.base import Loss, Output


class Cpo(Loss):
    """Contrastive preference optimisation (Xu et al., 2024), which needs no reference model."""

    mean_over = "examples"
    learns_from: ClassVar[LearnsFrom] = "preferences"
    rate_scale = 0.1

    class Settings(Section):
        """The keys of `train.loss` for CPO."""

        beta: PositiveFloat = setting(0.1, "The factor on the difference of the two log-probabilities.")
        cross_entropy: NonNegativeFloat = setting(1.0, "The weight of the chosen text's cross-entropy for a token.")

    @classmethod
    def check(cls, config: Config) -> None:
        if config.train.z_loss:
            raise UserError(f"train.loss={config.train.loss} takes no train.z_loss")

    @classmethod
    def completed(cls, made_up: Examples) -> Examples:
        pairs = -(-len(made_up) // 2)
        even = made_up.take(np.arange(2 * pairs) % len(made_up))
        return even.with_arrays(**{REFERENCE: Sentences.from_numbers([[0.0]] * len(even))}).grouped([2] * pairs)

    def baseline(self, output: Output) -> Any:
        """Return what is taken from each sequence's log-probability before the two of a pair are compared."""
        return 0

    def __call__(self, output: Output) -> Tensor:
        log_probabilities = output.sequence_log_probabilities()
        chosen, rejected = (self.settings.beta * (log_probabilities - self.baseline(output))).view(-1, 2).T
        output.log_by_example("preferred", 100.0 * (chosen > rejected))
        output.log_by_example("chosen_reward", chosen)
        output.log_by_example("rejected_reward", rejected)
        lengths = to_device(output.examples.target.lengths[::2].copy(), chosen.device)
        cross_entropies = -log_probabilities[::2] / lengths
        return (self.settings.cross_entropy * cross_entropies - F.logsigmoid(chosen - rejected)).sum()


class Dpo(Cpo):
    """Direct preference optimisation (Rafailov et al., 2023).

    The reference is the model that the run starts from. Its log-probabilities are stored with the examples.
    """

    learns_from = "preferences and a reference"

    class Settings(Cpo.Settings):
        """The keys of `train.loss` for DPO."""

        cross_entropy: NonNegativeFloat = setting(0.0, "The weight of the chosen text's cross-entropy for a token.")

    def baseline(self, output: Output) -> Tensor:
        return output.array(REFERENCE)
