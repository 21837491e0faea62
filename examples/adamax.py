"""A custom optimizer: AdaMax, which is Adam with the largest recent gradient in place of the root mean square.

manyheads run quickstart optimizer.name=examples.adamax:AdaMax
"""

import torch
from torch import Tensor

import manyheads


class AdaMax(manyheads.Optimizer):
    state = ("mean", "peak")  # ZeRO shards these, and checkpoints save them

    def step(
        self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float, count: int
    ) -> None:
        (beta1, beta2) = self.config.betas
        mean = state["mean"]
        peak = state["peak"]
        mean.lerp_(gradient, 1 - beta1)
        torch.maximum(peak * beta2, gradient.abs() + self.config.eps, out=peak)
        weights.mul_(1 - lr * weight_decay).addcdiv_(mean, peak, value=-lr / (1 - beta1**count))
