"""Adam with decoupled weight decay, by torch's fused kernel."""

from typing import Any

from torch import Tensor
from torch.optim.adamw import adamw

from manyheads.optim.base import Optimizer


class AdamW(Optimizer):
    state = ("exp_avg", "exp_avg_sq")

    def step(
        self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float, count: int
    ) -> None:
        (beta1, beta2), eps, done = self.config.betas, self.config.eps, weights.new_full((), count - 1)
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "beta1": beta1, "beta2": beta2, "eps": eps}
        options |= {"fused": True, "amsgrad": False, "maximize": False}
        adamw([weights], [gradient], [state["exp_avg"]], [state["exp_avg_sq"]], [], [done], **options)
