"""Matrix products in bf16 by our own kernels, for a CPU with AVX-512's bf16 instructions.

Unlike oneDNN, they need no code for each shape and so no padding, and they add a weight's gradient to its fp32 sum as
they make it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from manyheads.backends.cpu.library import call
from manyheads.backends.gradients import Total, claim_total, parameter_of


def can_multiply(x: Tensor, weight: Tensor) -> bool:
    """Return whether the kernels take these, in both passes. They read two neighbours of the summed axis at a time."""
    if not (x.dtype == weight.dtype == torch.bfloat16 and x.ndim == 2 and x.numel()) or weight.is_mkldnn:
        return False
    outputs, inputs = weight.shape
    return x.shape[1] == inputs and inputs % 2 == outputs % 2 == 0 and 1 in weight.stride()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what `Backend.linear` does, with no gradient."""
    x = x.contiguous()
    outputs, inputs = weight.shape
    y = x.new_empty(x.shape[0], outputs)
    call("product", x, inputs, *x.shape, weight, *weight.stride(), outputs, bias, y)
    return y


def write_outer_products(total: Total, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right`, a sum over tokens, to a contiguous total, or write it there if the total is new."""
    left = left.contiguous()
    right = right.contiguous()
    tokens, rows = left.shape
    call("outer_products", left, rows, rows, right, right.shape[1], right.shape[1], tokens, *total)


def write_column_sums(total: Total, x: Tensor) -> None:
    """Add the sum over the tokens of `x` to a total, or write it there if the total is new."""
    call("column_sums", x.contiguous(), *x.shape, *total)


def new_total(*shape: int) -> Total:
    """Return an fp32 total of this shape that holds no values yet."""
    return Total(torch.empty(shape, dtype=torch.float32), is_new=True)


class Bf16Linear(torch.autograd.Function):
    """`linear` with a backward pass, which adds the parameters' gradients straight to their totals where it can."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.parameters = parameter_of(weight), parameter_of(bias)
        return linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight_parameter, bias_parameter = ctx.parameters
        grad = grad.contiguous()
        grad_x = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = None
        grad_bias = None
        if x is not None:
            is_transposed = not weight.is_contiguous()  # the gradient is made as the weight lies in memory
            left, right = (x, grad) if is_transposed else (grad, x)
            claimed = claim_total(weight_parameter)
            total = claimed or new_total(left.shape[1], right.shape[1])
            write_outer_products(total, left, right)
            if not claimed:
                grad_weight = (total.values.T if is_transposed else total.values).to(weight.dtype)
        if ctx.needs_input_grad[2]:
            claimed = claim_total(bias_parameter)
            total = claimed or new_total(grad.shape[1])
            write_column_sums(total, grad)
            if not claimed:
                grad_bias = total.values.to(weight.dtype)
        return grad_x, grad_weight, grad_bias
