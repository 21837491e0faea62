"""Muon (Jordan et al., 2024): a layer's matrices move along their momentum, made orthogonal. The rest take AdamW.

The update is scaled to the size of AdamW's (Liu et al., 2025), so that one rate and one weight decay serve both.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from manyheads.config.section import Fraction, Section
from manyheads.optim.adamw import AdamW

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # steep at zero, so that a few rounds bring small singular values near 1
_ADAM_RMS = 0.2


class Muon(AdamW):
    """The optimizer that moves a layer's matrices along their orthogonalised momentum."""

    whole = ("hidden",)
    width_exponent = 0.5  # the update's singular values are all alike, and grow as the root of the width

    class Settings(Section):
        """The decay of the momentum, and the count of Newton-Schulz rounds."""

        momentum: Fraction = 0.95
        ns_steps: Annotated[int, Field(ge=1, le=20)] = 5

    def matrix_state(self, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        return {"momentum": (rows, columns)}

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        beta = self.settings.momentum
        nesterov = gradient.lerp_(state["momentum"].lerp_(gradient, 1 - beta), beta)
        update = _orthogonalised(nesterov.to(self.dtype), self.settings.ns_steps)
        return gradient.copy_(update).mul_(_ADAM_RMS * math.sqrt(max(gradient.shape)))

    def flops(self, width: int) -> float:
        return 5 * width * self.settings.ns_steps  # from 4 for a long matrix to 6 for a square one


def _orthogonalised(x: Tensor, rounds: int) -> Tensor:
    """Return the matrix with its singular values brought near 1, by Newton-Schulz iteration on the shorter side."""
    if len(x) > x.shape[1]:
        return _orthogonalised(x.T, rounds).T
    a, b, c = _POLYNOMIAL
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(rounds):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
