"""Normalisation over the last axis."""

import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ALONE, ONES, ZEROS, new_parameter
from manyheads.parallel.tensor import fan_out


class LayerNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = new_parameter((size,), ONES)
        self.bias = new_parameter((size,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias)


class RMSNorm(nn.Module):
    """If each rank of `group` normalises different heads with this one weight, its gradient is their sum."""

    def __init__(self, size: int, group: Group = ALONE) -> None:
        super().__init__()
        self.group = group
        self.weight = new_parameter((size,), ONES)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], fan_out(self.weight, self.group), eps=1e-6)


NORMS = {"layer": LayerNorm, "rms": RMSNorm}
