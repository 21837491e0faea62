"""Matrix products on a CPU, by oneDNN.

oneDNN generates code for each shape that it meets, which takes longer than a small product does, and every batch has
another count of tokens. So the tokens are padded with zeros to one of a few counts.
"""

from typing import Any

import torch
from torch import Tensor

_COUNTS_AN_OCTAVE = 32  # so the padding is about a hundredth of the work


class Linear(torch.autograd.Function):
    """`linear` with a backward pass, whose products are oneDNN's too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        tokens = len(grad)
        grad = _padded(grad)
        grad_weight = None
        grad_x = linear(grad, weight.T).resize_(tokens, weight.shape[1]) if ctx.needs_input_grad[0] else None
        if x is not None:  # in the weight's own layout, or autograd would copy it into that
            grad_weight = outer_products(grad, x) if weight.is_contiguous() else outer_products(x, grad).T
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what `Backend.linear` does, by oneDNN and with no gradient."""
    y = torch.ops.mkldnn._linear_pointwise(_padded(x), weight, bias, "none", [], "")
    return y.resize_(len(x), y.shape[1])  # unlike a slice, this may still be changed in place


def outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right`, a sum over tokens, by oneDNN."""
    left = _padded(left)
    right = _padded(right)
    if left.dtype == torch.float32:  # torch would give it to MKL
        return torch.ops.mkldnn._linear_pointwise(left.T, right.T, None, "none", [], "")
    return left.T @ right


def _padded(x: Tensor) -> Tensor:
    """Return x with rows of zeros added, up to the next of the few counts of tokens that products are made for."""
    next_power_of_two = 1 << len(x).bit_length()
    multiple = max(next_power_of_two // (2 * _COUNTS_AN_OCTAVE), 1)
    extra = -len(x) % multiple
    return torch.cat([x, x.new_zeros(extra, x.shape[1])]) if extra else x
