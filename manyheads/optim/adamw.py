"""Adam with decoupled weight decay, by torch's fused kernel."""

from torch import Tensor
from torch.optim.adamw import adamw

from manyheads.optim.base import Optimizer


class AdamW(Optimizer):
    """The optimizer that keeps two moments for each weight, and updates many shards in one kernel."""

    state = ("exp_avg", "exp_avg_sq")

    def step(
        self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float, count: int
    ) -> None:
        self._fused_step([weights], [gradient], [state], lr, weight_decay, count)

    def step_all(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Tensor]],
        lr: float,
        weight_decay: float,
        count: int,
    ) -> None:
        if type(self).step is AdamW.step:
            self._fused_step(weights, gradients, states, lr, weight_decay, count)
        else:  # a subclass has a step of its own
            super().step_all(weights, gradients, states, lr, weight_decay, count)

    def _fused_step(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Tensor]],
        lr: float,
        weight_decay: float,
        count: int,
    ) -> None:
        """Update all these shards and their states in place, by one call of torch's fused AdamW."""
        beta1, beta2 = self.config.betas
        adamw(
            weights,
            gradients,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=list(weights[0].new_full((len(weights),), count - 1).unbind()),
            lr=lr,
            weight_decay=weight_decay,
            beta1=beta1,
            beta2=beta2,
            eps=self.config.eps,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
