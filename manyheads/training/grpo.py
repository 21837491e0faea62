"""Group relative policy optimisation (Shao et al., 2024): the model learns from its own samples' rewards."""

from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from manyheads.config.choice import RewardChoice, Rewarded
from manyheads.config.limits import MOST_SAMPLES
from manyheads.config.policy import setting
from manyheads.config.schema import Config
from manyheads.config.section import Section
from manyheads.data.examples import LABEL_WEIGHTS, REFERENCE, Examples, Sentences
from manyheads.errors import UserError
from manyheads.metrics.rewards import Rewards
from manyheads.model.losses.base import Loss, Output

if TYPE_CHECKING:  # reading a config imports its loss, and should not bring in DeepSpeed
    from manyheads.training.step_sources import StepSource
    from manyheads.training.trainer import Trainer

# The names of a sample's arrays. Each metric's score has the name of the reward, a slash and its own.
ADVANTAGE = "advantage"
REWARD = "reward"
_LEAST_SPREAD = 1e-4  # as in TRL


class Grpo(Loss):
    """Each sample's log-probability times its advantage over the others of its source, as a mean over the tokens.

    A sample is used once, by the weights that drew it, so there is no ratio to clip.
    """

    learns_from = "samples"
    rate_scale = 0.1

    class Settings(Section):
        """The keys of `train.loss` for GRPO."""

        rewards: Rewarded = setting((RewardChoice(name="chrf"),), "The metrics whose weighted sum is the reward.")
        samples: Annotated[int, Field(ge=2, le=MOST_SAMPLES)] = setting(8, "The outputs drawn for each source.")
        temperature: PositiveFloat = setting(1.0, "The temperature of the sampling.")
        beta: NonNegativeFloat = setting(0.0, "The weight of the divergence from the weights that the run began with.")

    @property
    def samples(self) -> int:
        return self.settings.samples

    @classmethod
    def check(cls, config: Config) -> None:
        if config.train.z_loss or config.data.both_directions:
            raise UserError("train.loss=grpo takes neither train.z_loss nor data.both_directions")
        for lang in {config.data.languages_of(entry)[1] for phase in config.after(0) for entry in phase.data.train}:
            Rewards(config.train.loss.settings.rewards, lang, config.score)  # for its checks

    def fetch(self, config: Config) -> None:
        Rewards(self.settings.rewards, config.data.languages[1], config.score).fetch()

    @classmethod
    def completed(cls, made_up: Examples) -> Examples:
        zeros = Sentences.from_numbers([[0.0]] * len(made_up))
        ones = Sentences(np.ones(len(made_up.labels), np.float32), made_up.target.lengths)
        return made_up.with_arrays(**{ADVANTAGE: zeros, REWARD: zeros, LABEL_WEIGHTS: ones})

    def step_source(self, trainer: "Trainer") -> "StepSource":
        from manyheads.training.rollouts import Rollouts

        return Rollouts(trainer, self)

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Return how much better each sample is than the others of its source: [sources, samples] -> the same."""
        spreads = rewards.std(axis=1, ddof=1, keepdims=True)
        return (rewards - rewards.mean(axis=1, keepdims=True)) / (spreads + _LEAST_SPREAD)

    def __call__(self, output: Output) -> Tensor:
        """Return a loss with the policy's gradient. Its value is minus the mean reward, plus any divergence's term.

        The sum of the weighted log-probabilities itself stays near zero however the run goes.
        """
        log_probabilities = output.label_log_probabilities(self.settings.temperature)
        weights = output.array(LABEL_WEIGHTS)
        losses = output.array(ADVANTAGE)[output.owners] * (log_probabilities.detach() - log_probabilities)
        if REFERENCE in output.examples.further:
            log_ratios = output.array(REFERENCE) - log_probabilities
            divergences = log_ratios.expm1() - log_ratios  # Schulman's estimate, which is never negative
            output.log("divergence", divergences * weights / output.mean_label_weight)
            if self.settings.beta:
                losses = losses + self.settings.beta * divergences
        for name in output.examples.further:
            if name.partition("/")[0] == REWARD:
                output.log_by_example(name, output.array(name))
        output.log_by_example("length", weights)
        tokens_a_sample = output.labels_an_example * output.mean_label_weight
        return (losses * weights).sum() - output.array(REWARD).sum() * tokens_a_sample
