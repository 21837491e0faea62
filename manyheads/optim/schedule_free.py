"""Schedule-Free AdamW (Defazio et al., 2024), which needs no last step to aim at.

A fast sequence z takes Adam's steps, and the model is its running `average`. Gradients are taken at the weights, which
lie between the two. So z follows from those, and is not stored.
"""

import torch
from torch import Tensor

from manyheads.optim.base import Optimizer


class ScheduleFree(Optimizer):
    """The optimizer that averages its iterates in place of decaying its rate."""

    state = ("average", "exp_avg_sq")
    follows_schedule = False

    def step(
        self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float, count: int
    ) -> None:
        beta1, beta2 = self.config.betas
        average = state["average"]
        squares = state["exp_avg_sq"]
        squares.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        gradient.div_((squares / (1 - beta2**count)).sqrt_().add_(self.config.eps))
        gradient.add_(weights, alpha=weight_decay)
        z = torch.lerp(average, weights, 1 / (1 - beta1)).sub_(gradient, alpha=lr)
        average.lerp_(z, self._share(count))
        torch.lerp(z, average, beta1, out=weights)

    def _share(self, count: int) -> float:
        """Return the share of update number `count` in the average, where each counts as the square of its rate."""
        rising = min(count, max(self.config.warmup_steps, 1))
        during_warm_up = rising * (rising + 1) * (2 * rising + 1) / 6
        after_warm_up = (count - rising) * rising**2
        return rising**2 / (during_warm_up + after_warm_up)
