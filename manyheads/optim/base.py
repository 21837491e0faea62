"""The optimizer's interface."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from manyheads.config.choice import Configurable
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.schema import Config
from manyheads.errors import UserError

ParameterKind = Literal["hidden", "embedding", "vector"]  # a matrix in a layer, another matrix, or the rest


class Optimizer(Configurable):
    """`step` treats each weight by itself, so that it can be given any shard of them.

    Matrices of the kinds in `whole` go to `direction` instead, each on one rank.
    """

    # The names of the fp32 values that `step` keeps for each weight, from zero. One that is named `average` starts as
    # the weights do, and takes their place in validation and in the saved model.
    state: ClassVar[tuple[str, ...]] = ()
    whole: ClassVar[tuple[ParameterKind, ...]] = ()
    follows_schedule: ClassVar[bool] = True  # or else the rate is constant after the warm-up
    width_exponent: ClassVar[float] = 1.0  # a hidden matrix's best rate falls as the width to this power
    dtype = torch.float32  # for products: bf16 if the run's are

    def __init__(self, config: OptimizerConfig, settings: Any = None) -> None:
        self.config, self.settings = config, settings

    @classmethod
    def check(cls, config: Config) -> None:
        name = config.optimizer.name
        if config.optimizer.ema_decay and "average" in cls.state:
            raise UserError(f"{name} averages the weights itself: set optimizer.ema_decay=0")
        if config.optimizer.ema_decay and "weights" in cls.state:
            raise UserError(f"optimizer.ema_decay stores `weights`, so {name} needs another name for its state")

    def step(
        self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float, count: int
    ) -> None:
        """Change `weights` and `state` in place. All are flat fp32 tensors of one length.

        The gradient is already clipped. `count` is the number of this update, from 1: a skipped step has none.
        """
        raise NotImplementedError

    def step_all(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Tensor]],
        lr: float,
        weight_decay: float,
        count: int,
    ) -> None:
        """Take a `step` for each of several shards. Override it to launch one kernel for all of them."""
        for shard, gradient, state in zip(weights, gradients, states, strict=True):
            self.step(shard, gradient, state, lr, weight_decay, count)

    def matrix_state(self, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the fp32 values that `direction` keeps for a matrix, from zero."""
        return {}

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        """[rows, columns] -> the same. The trainer decays the matrix, and subtracts this times the rate.

        Change `state` in place. The gradient may be overwritten.
        """
        raise NotImplementedError

    def flops(self, width: int) -> float:
        """Of `direction`, for each weight of a matrix whose shorter side is this long. It is for the planner."""
        return 0
