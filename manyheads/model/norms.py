"""Normalisation over the last axis.

If the ranks of a `group` normalise different heads or tokens with one weight, its gradient is their sum.
"""

import torch
from torch import Tensor, nn

from manyheads.backends.generic import Backend
from manyheads.config.resolved import ModelSpec
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.parameters import ONES, ZEROS, new_parameter
from manyheads.parallel.tensor import copy_to_group


class LayerNorm(nn.Module):
    """Layer normalisation, with a learned weight and bias: [..., size] -> the same."""

    def __init__(self, size: int, backend: Backend, group: Group = ALONE, eps: float = 1e-5) -> None:
        super().__init__()
        self.backend = backend
        self.group = group
        self.eps = eps
        self.weight = new_parameter((size,), ONES)
        self.bias = new_parameter((size,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        """Bring each vector to mean 0 and variance 1, then scale and shift it: [..., size] -> the same."""
        weight = copy_to_group(self.weight, self.group)
        bias = copy_to_group(self.bias, self.group)
        return self.backend.layer_norm(x, weight, bias, self.eps)


class RMSNorm(nn.Module):
    """Division by the root mean square, with a learned weight and no bias: [..., size] -> the same."""

    def __init__(self, size: int, backend: Backend, group: Group = ALONE, eps: float = 1e-6) -> None:
        super().__init__()
        self.backend = backend
        self.group = group
        self.eps = eps
        self.weight = new_parameter((size,), ONES)

    def forward(self, x: Tensor) -> Tensor:
        """Divide each vector by its root mean square, then scale it: [..., size] -> the same."""
        return self.backend.rms_norm(x, copy_to_group(self.weight, self.group), self.eps)


class ZeroCentredRMSNorm(RMSNorm):
    """RMSNorm that multiplies by 1 plus its weight. It does so in fp32, since 16 bits would lose a small weight."""

    def __init__(self, size: int, backend: Backend, group: Group = ALONE, eps: float = 1e-6) -> None:
        super().__init__(size, backend, group, eps)
        self.weight = new_parameter((size,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        exact = torch.promote_types(x.dtype, torch.float32)
        gains = 1 + copy_to_group(self.weight, self.group).to(exact)
        return self.backend.rms_norm(x.to(exact), gains, self.eps).to(x.dtype)


def rms_norm_class(config: ModelSpec) -> type[RMSNorm]:
    """Return the model's kind of RMSNorm."""
    return ZeroCentredRMSNorm if config.zero_centred_norms else RMSNorm


def new_norm(config: ModelSpec, backend: Backend, group: Group = ALONE) -> nn.Module:
    """Return a norm over d_model features, of the type that `model.norm_type` names."""
    cls = LayerNorm if config.norm_type == "layer" else rms_norm_class(config)
    return cls(config.d_model, backend, group, config.epsilon)
