"""Products in int8, for decoding on a CPU.

Each row of the weight is rounded once, and each token as it comes, to a scale of its own. So a token's result does not
depend on what else is in its batch.
"""

import torch
from torch import Tensor

LEVELS = 127  # on each side of zero


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return [rows, columns] as int8, and in fp32 what a level stands for in each row."""
    peaks = matrix.abs().amax(1).float()
    inverses = (torch.full_like(peaks, LEVELS) / peaks).nan_to_num_(posinf=0)  # for a row of zeros
    return (matrix * inverses[:, None]).round_().to(torch.int8), peaks / LEVELS


class Int8Linear:
    """A `Backend.linear` with one weight, [outputs, inputs], that multiplies in int8 in plain torch."""

    def __init__(self, weight: Tensor) -> None:
        self._levels, self._scales = quantized(weight)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        levels, scales = quantized(x)
        y = torch._int_mm(levels, self._levels.T) * scales[:, None] * self._scales
        if bias is not None:
            y = y + bias
        return y.to(x.dtype)
