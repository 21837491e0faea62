"""Auxiliary losses and logged values, from any layer on any stage.

Each is given for every token, and is summed and divided by the tokens of the whole step. So it is the same mean on any
layout. An auxiliary loss never travels to the last stage: its gradient starts where it was added.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyheads.errors import UserError


class AuxLoss(NamedTuple):
    """A value that is added to the loss, or logged, or both."""

    name: str  # none is logged without one
    total: Tensor  # over a micro-batch's tokens
    weight: float  # in the loss


@dataclass(frozen=True, kw_only=True)
class TakesAuxLosses:
    """Some tokens, for which a layer or a loss can add a value to the loss or to the logs."""

    aux_losses: list[AuxLoss] | None = None  # none outside training
    is_real: Tensor | None = None  # [tokens]: false for padding. None stands for all true. See `static_batch.py`

    @property
    def count(self) -> int:
        """The count of tokens, with any padding."""
        raise NotImplementedError

    def add_loss(self, name: str, values: Tensor, weight: float = 1.0) -> None:
        """Add `weight` times the step's mean of `values` [tokens] to the loss, and log that mean."""
        if values.shape != (self.count,):
            raise UserError(f"{name} must have a value for each of {self.count} tokens, and has {list(values.shape)}")
        if self.aux_losses is not None:
            values = values if self.is_real is None else values.where(self.is_real, 0)
            total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
            self.aux_losses.append(AuxLoss(name, total, weight))

    def log(self, name: str, values: Tensor) -> None:
        """Log the step's mean of `values` [tokens]."""
        self.add_loss(name, values.detach(), 0.0)


@dataclass
class RunningSums:
    """One micro-batch's shares of the step's means."""

    means: dict[str, Tensor] = field(default_factory=dict)  # by tag
    loss: Tensor | float = 0.0  # of the auxiliary losses, beside what the model returns
    gradient_scale: Tensor | float = 1.0  # what the engine multiplies the loss by

    def clear(self) -> None:
        """Forget the sums, for a micro-batch that is run again."""
        self.means = {}
        self.loss = 0.0

    def take_in(self, means: dict[str, Tensor], loss: Tensor) -> None:
        """Add the sums of a pass that was replayed from a graph."""
        for tag, mean in means.items():
            self.means[tag] = self.means[tag] + mean if tag in self.means else mean
        self.loss = self.loss + loss

    def add(self, x: Tensor, aux_losses: list[AuxLoss], share: Tensor | float, tag: str) -> Tensor:
        """Count these auxiliary losses in the sums, and return `x`, whose backward pass now also starts theirs.

        `share` is the weight of one token in the step's mean. `tag` is the name to log under, with `{}` for an
        auxiliary loss's own name.
        """
        for name, total, _ in aux_losses:
            if name:
                full_tag = tag.format(name)
                self.means[full_tag] = self.means.get(full_tag, 0) + total.detach() * share
        weighted = [total * (weight * share) for _, total, weight in aux_losses if weight]
        if not weighted:
            return x
        loss = torch.stack(weighted).sum()
        self.loss = self.loss + loss.detach()
        return _WithLoss.apply(x, loss, self.gradient_scale)


class _WithLoss(torch.autograd.Function):
    """A copy of `x` whose backward pass also gives `loss` a gradient of `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: Tensor | float) -> Tensor:
        ctx.gradient = torch.ones_like(loss) * scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient, None
