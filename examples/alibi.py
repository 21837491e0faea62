"""A position encoding: ALiBi (Press et al., 2022), which lowers each attention score in proportion to the distance.

manyheads run quickstart model.positions=examples.alibi:Alibi
"""

from collections.abc import Callable

import torch
from torch import Tensor

import manyheads


class Alibi(manyheads.Positions):
    """Each head has a slope of its own. They fall geometrically, down to `2 ** -lowest_exponent`."""

    acts_on = "scores"

    class Settings(manyheads.Settings):
        lowest_exponent: float = 8.0

    def forward(self, tokens: manyheads.Tokens, distances: Callable[[], Tensor]) -> Tensor:
        """Return the bias for this rank's heads: [heads, *the shape of the distances]."""
        distance = distances().abs()
        heads = self.site.config.heads
        numbers = torch.arange(1, heads + 1, device=distance.device)[self.site.own_heads]
        slopes = 2 ** (-self.settings.lowest_exponent * numbers / heads)
        return (distance[..., None] * -slopes).movedim(-1, 0)
