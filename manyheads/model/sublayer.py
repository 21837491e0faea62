"""What attention and feed-forward modules have in common: where they stand, and what they cost."""

import math
from collections.abc import Sized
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
        """Whether the sublayer is in the decoder, where a token sees no later one."""
        return self.name.startswith("decoder")

    def column_parallel(
        self, inputs: int, outputs: int, bias: bool = False, init: Init | None = None
    ) -> ColumnParallelLinear:
        """Return a linear layer of which each tensor rank computes some of the outputs."""
        linear = ColumnParallelLinear(inputs, outputs, init or xavier(inputs, outputs), self.group, self.backend, bias)
        linear.takes_shards = self.takes_shards
        return linear

    def row_parallel(
        self, inputs: int, outputs: int, bias: bool = False, init: Init | None = None
    ) -> RowParallelLinear:
        """Return a linear layer that takes each tensor rank's part of the inputs, and gives all the outputs."""
        init = init or xavier(inputs, outputs, self.gain)
        linear = RowParallelLinear(inputs, outputs, init, self.group, self.backend, bias)
        linear.takes_shards = self.takes_shards
        return linear


class Sublayer(nn.Module, Configurable):
    """The base class of a layer's attention and feed-forward modules.

    It may hold any torch modules. Those are whole on each tensor rank, so give them whole tensors.

    A class declared with `compiles=True` promises that torch.compile can trace it, and that it leaves torch's random
    numbers alone. One with `takes_shards=True` heeds `site.takes_shards`. One with `captures=True` can be replayed
    from a CUDA graph: it draws no random numbers, and nothing that it reads on the host changes between batches. One
    with `tokenwise=True` mixes tokens only by `sdpa`, so a context split need not give it whole sentences. A subclass
    inherits none of these promises.
    """

    compiles = False
    takes_shards = False
    captures = False
    tokenwise = False
    has_ordinary_parameters = False
    capture_obstacle = ""  # why it cannot be captured, for the log

    def __init_subclass__(
        cls, compiles: bool = False, takes_shards: bool = False, captures: bool = False, tokenwise: bool = False
    ) -> None:
        cls.compiles = compiles
        cls.takes_shards = takes_shards
        cls.captures = captures
        cls.tokenwise = tokenwise

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__()
        self.site = site
        self.settings = settings

    def flops(self, tokens: float, keys: float) -> float:
        """Return the FLOPs of the forward pass for one sentence of `tokens` tokens that attends to `keys` tokens.

        By default, each matrix is used once for each token.
        """
        return 2 * tokens * matrix_elements(self)


def matrix_elements(module: nn.Module) -> int:
    """Return the count of elements in all of a module's matrices, before any split between ranks."""
    return sum(
        math.prod(placement.shape) for placement in map(placement_of, module.parameters()) if placement.is_matrix
    )


def hook_count(model: nn.Module) -> int:
    """Count the hooks on all of a model's modules, and on its parameters' gradients."""
    hooks: list[Sized | None] = []
    for module in model.modules():
        hooks += [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]
    for parameter in model.parameters():
        hooks += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return sum(len(of_one_kind) for of_one_kind in hooks if of_one_kind)


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module itself, and not one within it, has a forward or a backward hook."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
