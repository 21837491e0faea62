"""Products with a weight that will not change again, by our own kernels.

Each sum has one order, so a token's result does not depend on the other tokens, or on how many there are. The
libraries' products choose their order by the shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.cpu.library import SUFFIXES, call, constant
from manyheads.backends.int8 import quantized

_WORD_BYTES = 4


class PanelLinear:
    """A `Backend.linear` with one weight, [outputs, inputs], which is laid out once as our kernel reads it."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs = len(weight)
        self._dtype = weight.dtype if weight.dtype in SUFFIXES else torch.float32
        self._panels = _as_panels(weight.to(self._dtype))

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        tokens = _in_whole_words(x.to(self._dtype))
        if bias is not None:
            bias = bias.to(self._dtype)
        y = tokens.new_empty(x.shape[0], self._outputs)
        call("panel_product", tokens, x.shape[0], self._panels.shape[1], self._panels, bias, self._outputs, y)
        return y.to(x.dtype)


class Int8PanelLinear:
    """An `Int8Linear` by our kernel, which rounds the tokens and scales the sums in the same pass."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs = len(weight)
        levels, scales = quantized(weight)
        padding = (0, -self._outputs % constant("panel_width"))
        self._scales = F.pad(scales, padding)
        self._sums = F.pad(levels.sum(1, dtype=torch.int32), padding)
        self._panels = _as_panels(levels if constant("levels_a_word") == _WORD_BYTES else levels.short())

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = x.new_empty(x.shape[0], self._outputs)
        call("int8_product", x.contiguous(), *x.shape, self._panels, self._scales, self._sums, bias, self._outputs, y)
        return y


def _as_panels(weight: Tensor) -> Tensor:
    """Lay [outputs, inputs] out as 32-bit words, [panels, words of a row, a panel's outputs], padded with zeros."""
    width = constant("panel_width")
    if extra := -len(weight) % width:
        weight = F.pad(weight, (0, 0, 0, extra))
    if weight.element_size() < _WORD_BYTES:
        weight = _in_whole_words(weight)
    return weight.view(torch.int32).unflatten(0, (-1, width)).transpose(1, 2).contiguous()


def _in_whole_words(x: Tensor) -> Tensor:
    """Return the rows one after another, each padded with zeros to a whole word."""
    if extra := -x.shape[1] % (_WORD_BYTES // x.element_size()):
        x = F.pad(x, (0, extra))
    return x.contiguous()
