"""Matrix products on a CPU, by oneDNN.

oneDNN generates code for each shape that it meets, which takes longer than a small product does, and every batch has
another count of tokens. So the tokens are padded with zeros to one of a few counts.
"""

from typing import Any

import torch
from torch import Tensor

_COUNTS_AN_OCTAVE = 32  # so the padding is about a hundredth of the work


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), tokens, grad, grad_weight = ctx.saved_tensors, len(grad), _padded(grad), None
        grad_x = linear(grad, weight.T).resize_(tokens, weight.shape[1]) if ctx.needs_input_grad[0] else None
        if x is not None:  # in the weight's own layout, or autograd would copy it into that
            grad_weight = outer_products(grad, x) if weight.is_contiguous() else outer_products(x, grad).T
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = torch.ops.mkldnn._linear_pointwise(_padded(x), weight, bias, "none", [], "")
    return y.resize_(len(x), y.shape[1])  # unlike a slice, this may still be changed in place


def outer_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`"""
    left, right = _padded(left), _padded(right)
    if left.dtype == torch.float32:  # torch would give it to MKL
        return torch.ops.mkldnn._linear_pointwise(left.T, right.T, None, "none", [], "")
    return left.T @ right


def _padded(x: Tensor) -> Tensor:
    extra = -len(x) % max((1 << len(x).bit_length()) // (2 * _COUNTS_AN_OCTAVE), 1)
    return torch.cat([x, x.new_zeros(extra, x.shape[1])]) if extra else x
