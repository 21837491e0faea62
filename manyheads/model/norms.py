"""Normalisation over the last axis.

If the ranks of a `group` normalise different heads or tokens with one weight, its gradient is their sum.
"""

from torch import Tensor, nn

from manyheads.backends.generic import Backend
from manyheads.config.resolved import ModelSpec
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.parameters import ONES, ZEROS, new_parameter
from manyheads.parallel.tensor import copy_to_group


class LayerNorm(nn.Module):
    def __init__(self, size: int, backend: Backend, group: Group = ALONE, eps: float = 1e-5) -> None:
        super().__init__()
        self.backend, self.group, self.eps = backend, group, eps
        self.weight = new_parameter((size,), ONES)
        self.bias = new_parameter((size,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = copy_to_group(self.weight, self.group), copy_to_group(self.bias, self.group)
        return self.backend.layer_norm(x, weight, bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, size: int, backend: Backend, group: Group = ALONE, eps: float = 1e-6) -> None:
        super().__init__()
        self.backend, self.group, self.eps = backend, group, eps
        self.weight = new_parameter((size,), ONES)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, copy_to_group(self.weight, self.group), self.eps)


def new_norm(config: ModelSpec, backend: Backend, group: Group = ALONE) -> nn.Module:
    return (LayerNorm if config.norm_type == "layer" else RMSNorm)(config.d_model, backend, group, config.epsilon)
