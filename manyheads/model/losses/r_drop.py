"""R-Drop (Liang et al., 2021): each example passes twice with different dropout, and the two must agree."""

import logging
from dataclasses import replace

import numpy as np
from pydantic import PositiveFloat
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.schema import Config
from manyheads.config.section import Section
from manyheads.data.examples import positions
from manyheads.model.losses.base import Loss, Output
from manyheads.model.losses.fused import Mixed

log = logging.getLogger(__name__)


class RDrop(Loss):
    """The cross-entropy of two copies of each example, plus the symmetric KL divergence between their outputs."""

    copies = 2
    takes_label_weights = False

    class Settings(Section):
        """The settings of R-Drop."""

        alpha: PositiveFloat = 5.0  # of the mean of the two divergences, beside the sum of the two cross-entropies

    @classmethod
    def check(cls, config: Config) -> None:
        if not (config.model.dropout or config.model.attention_dropout or config.model.expert_dropout):
            log.warning(
                "Without dropout, R-Drop's two passes are the same: train.loss=cross_entropy takes half the time"
            )

    def __call__(self, output: Output) -> Tensor:
        backend = output.vocabulary.backend
        group = output.vocabulary.group
        order = to_device(_side_by_side(output.examples.target.lengths[::2]), backend.device)
        paired = replace(output, states=output.states.index_select(0, order), labels=output.labels[order])

        def divergence(logits: Tensor, normalisers: Tensor, _: slice) -> tuple[Tensor, Tensor]:
            return backend.pair_divergence(logits, normalisers, group)

        mixed = Mixed(divergence, self.settings.alpha / 2)
        return paired.cross_entropy(self.config.label_smoothing, self.config.z_loss, mixed)


def _side_by_side(lengths: np.ndarray) -> np.ndarray:
    """Return the order of the labels in which each is followed by its copy. `lengths` has each example's once."""
    firsts = np.repeat(2 * (np.cumsum(lengths) - lengths), lengths) + positions(lengths)
    return np.stack([firsts, firsts + np.repeat(lengths, lengths)], 1).ravel()
