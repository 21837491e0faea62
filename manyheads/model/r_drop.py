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
from manyheads.model.fused_loss import Mixed
from manyheads.model.loss import Loss, Output
from manyheads.parallel.grid import Group

log = logging.getLogger(__name__)


class RDrop(Loss):
    copies = 2

    class Settings(Section):
        alpha: PositiveFloat = 5.0  # of the mean of the two divergences, beside the sum of the two cross-entropies

    def check(self, config: Config) -> None:
        if not (config.model.dropout or config.model.attention_dropout or config.model.expert_dropout):
            log.warning(
                "Without dropout, R-Drop's two passes are the same: train.loss=cross_entropy takes half the time"
            )

    def __call__(self, output: Output) -> Tensor:
        backend, group = output.vocabulary.backend, output.vocabulary.group
        order = to_device(_side_by_side(output.examples.target.lengths[::2]), backend.device)
        paired = replace(output, states=output.states.index_select(0, order), labels=output.labels[order])
        divergence = backend.compiled(_between_neighbours)
        mixed = Mixed(lambda logits, normalisers, _: divergence(logits, normalisers, group), self.settings.alpha / 2)
        return paired.cross_entropy(self.config.label_smoothing, self.config.z_loss, mixed)


def _side_by_side(lengths: np.ndarray) -> np.ndarray:
    """The order of the labels in which each is followed by its copy."""
    firsts = np.repeat(2 * (np.cumsum(lengths) - lengths), lengths) + positions(lengths)
    return np.stack([firsts, firsts + np.repeat(lengths, lengths)], 1).ravel()


def _between_neighbours(logits: Tensor, normalisers: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """KL(p, q) + KL(q, p). Its gradient for p's logits is `p (1 + log p - log q - KL(p, q)) - q`."""
    log_p = (logits - normalisers[:, None]).unflatten(0, (-1, 2))
    p = log_p.exp()
    weighted = log_p.sub_(log_p.flip(1)).mul_(p)
    divergences = group.sum_(weighted.sum(2, keepdim=True))
    return divergences.sum(), weighted.addcmul_(p, 1 - divergences).sub_(p.flip(1)).flatten(0, 1)
