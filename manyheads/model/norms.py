"""Normalisation over the last axis."""

import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.backends.generic import Backend
from manyheads.config.schema import ModelConfig
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ALONE, ONES, ZEROS, new_parameter
from manyheads.parallel.tensor import copy_to_group


class LayerNorm(nn.Module):
    def __init__(self, size: int, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.weight = new_parameter((size,), ONES)
        self.bias = new_parameter((size,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.layer_norm(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    """If each rank of `group` normalises different heads with this one weight, its gradient is their sum."""

    def __init__(self, size: int, group: Group = ALONE) -> None:
        super().__init__()
        self.group = group
        self.weight = new_parameter((size,), ONES)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], copy_to_group(self.weight, self.group), eps=1e-6)


def new_norm(config: ModelConfig, backend: Backend) -> nn.Module:
    return LayerNorm(config.d_model, backend) if config.norm_type == "layer" else RMSNorm(config.d_model)
