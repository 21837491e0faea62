"""What attention and feed-forward modules have in common: where they stand, and what they cost."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from manyheads.backends.generic import Backend
from manyheads.config.choice import Configurable
from manyheads.config.resolved import ModelSpec
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.parameters import Init, placement_of, xavier
from manyheads.parallel.tensor import ColumnParallelLinear, RowParallelLinear


@dataclass(frozen=True)
class Site:
    """A sublayer's place in the model, and this rank's place in the job."""

    name: str  # such as `decoder.3.self_attention`
    config: ModelSpec
    group: Group  # the ranks of the tensor split
    backend: Backend
    gain: float  # for the initial values of the sublayer's last matrix
    experts: Group = ALONE  # the ranks between which experts are divided
    takes_shards: bool = False  # under sequence parallelism, it is given and returns only this rank's tokens
    window: int | None = None  # how far to each side its layer's self-attention sees

    @property
    def is_causal(self) -> bool:
        return self.name.startswith("decoder")

    def column_parallel(
        self, inputs: int, outputs: int, bias: bool = False, init: Init | None = None
    ) -> ColumnParallelLinear:
        """A linear layer of which each tensor rank computes some of the outputs."""
        linear = ColumnParallelLinear(inputs, outputs, init or xavier(inputs, outputs), self.group, self.backend, bias)
        linear.takes_shards = self.takes_shards
        return linear

    def row_parallel(
        self, inputs: int, outputs: int, bias: bool = False, init: Init | None = None
    ) -> RowParallelLinear:
        """A linear layer that takes each tensor rank's part of the inputs, and gives all the outputs."""
        init = init or xavier(inputs, outputs, self.gain)
        linear = RowParallelLinear(inputs, outputs, init, self.group, self.backend, bias)
        linear.takes_shards = self.takes_shards
        return linear


class Sublayer(nn.Module, Configurable):
    """It may hold any torch modules. Those are whole on each tensor rank, so give them whole tensors.

    A class declared with `compiles=True` promises that torch.compile can trace it, and that it leaves torch's random
    numbers alone. One with `takes_shards=True` heeds `site.takes_shards`. One with `captures=True` can be replayed
    from a CUDA graph: it draws no random numbers, and nothing that it reads on the host changes between batches. A
    subclass inherits none of these promises.
    """

    compiles = takes_shards = captures = has_ordinary_parameters = False
    capture_obstacle = ""  # why it cannot be captured, for the log

    def __init_subclass__(cls, compiles: bool = False, takes_shards: bool = False, captures: bool = False) -> None:
        cls.compiles = compiles
        cls.takes_shards = takes_shards
        cls.captures = captures

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__()
        self.site, self.settings = site, settings

    def flops(self, tokens: float, keys: float) -> float:
        """Of the forward pass for one sentence that attends to `keys` tokens. By default, each matrix is used once."""
        return 2 * tokens * matrix_elements(self)


def matrix_elements(module: nn.Module) -> int:
    return sum(math.prod(each.shape) for each in map(placement_of, module.parameters()) if each.is_matrix)


def hook_count(model: nn.Module) -> int:
    """Count the hooks on all of a model's modules, and on its parameters' gradients."""
    on_modules = (
        hooks
        for each in model.modules()
        for hooks in (each._forward_hooks, each._forward_pre_hooks, each._backward_hooks, each._backward_pre_hooks)
    )
    on_parameters = (
        hooks for each in model.parameters() for hooks in (each._backward_hooks, each._post_accumulate_grad_hooks)
    )
    return sum(len(hooks) for hooks in (*on_modules, *on_parameters) if hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
