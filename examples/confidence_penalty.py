"""A loss with an auxiliary term: cross-entropy, less a reward for the entropy of each prediction.

manyheads run quickstart train.loss=examples.confidence_penalty:ConfidencePenalty train.label_smoothing=0
"""

from pydantic import NonNegativeFloat
from torch import Tensor

import manyheads


class ConfidencePenalty(manyheads.Loss):
    class Settings(manyheads.Settings):
        weight: NonNegativeFloat = 0.1

    def __call__(self, output: manyheads.Output) -> Tensor:
        log_probabilities = output.logits().log_softmax(1)
        entropy = -(log_probabilities.exp() * log_probabilities).sum(1)
        # Give one value for each label. The trainer takes the mean over the whole step, and logs it as train/entropy.
        output.add_loss("entropy", entropy, weight=-self.settings.weight)
        return output.cross_entropy(self.config.label_smoothing)
