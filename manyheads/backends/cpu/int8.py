"""Products in int8 by our own kernel, for a CPU with AVX-512's VNNI instructions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.cpu.library import call
from manyheads.backends.int8 import quantized

_PANEL = 64  # outputs that the kernel takes at once
_WORD = 4  # inputs that one instruction multiplies
_SHIFT = 128  # the instruction takes unsigned inputs


class FusedInt8Linear:
    """It does what `Int8Linear` does, and rounds the tokens and scales the sums in the same pass."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs, inputs = weight.shape
        levels, scales = quantized(weight)
        levels = F.pad(levels, (0, -inputs % _WORD, 0, -self._outputs % _PANEL)).contiguous()
        self._scales = F.pad(scales, (0, -self._outputs % _PANEL))
        self._offsets = _SHIFT * levels.sum(1, dtype=torch.int32)
        self._panels = levels.view(torch.int32).unflatten(0, (-1, _PANEL)).transpose(1, 2).contiguous()

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = x.new_empty(x.shape[0], self._outputs)
        call(
            "int8_product", x.contiguous(), *x.shape, self._panels, self._scales, self._offsets, bias, self._outputs, y
        )
        return y
