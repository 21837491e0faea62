"""The optimizer's interface."""

from typing import Any, ClassVar

from torch import Tensor

from manyheads.config.choice import Configurable
from manyheads.config.schema import OptimizerConfig


class Optimizer(Configurable):
    """An update rule that treats each weight by itself, so that it can be given any shard of them."""

    state: ClassVar[tuple[str, ...]] = ()  # the names of the fp32 values that it keeps for each weight, from zero

    def __init__(self, config: OptimizerConfig, settings: Any = None) -> None:
        self.config, self.settings = config, settings

    def step(
        self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float, count: int
    ) -> None:
        """Change `weights` and `state` in place. All are flat fp32 tensors of one length.

        The gradient is already clipped. `count` is the number of this update, from 1: a skipped step has none.
        """
        raise NotImplementedError
