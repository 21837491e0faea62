"""A weight's gradient, put off until the pipeline has nothing more urgent to do.

The stage before waits only for the gradient of a layer's input. That of its weight is half of the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.backends.gradients import Total, defer_total

AddGradient = Callable[[Tensor, Tensor, Tensor], None]  # adds to an fp32 sum, from a product's input and its gradient


def with_deferred_gradient(y: Tensor, x: Tensor, weight: nn.Parameter, add_gradient: AddGradient) -> Tensor:
    """Return `y`, a product of `x` and the detached weight. Its backward pass has the weight's gradient made later."""
    return _Deferred.apply(y, x.detach(), weight, add_gradient)


class _Deferred(torch.autograd.Function):
    """The function of `with_deferred_gradient`. Where nothing can be put off, it makes the gradient at once."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: nn.Parameter, add_gradient: AddGradient) -> Tensor:
        ctx.mark_dirty(y)  # unlike a view, it may then still be changed in place
        ctx.save_for_backward(x)
        ctx.weight = weight
        ctx.add_gradient = add_gradient
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        (x,) = ctx.saved_tensors
        write = partial(_write, ctx.add_gradient, x, grad)
        if defer_total(weight, write):
            return grad, None, None, None
        values = torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
        write(Total(values, is_new=True))
        return grad, None, values.to(weight.dtype), None


@torch.no_grad()
def _write(add_gradient: AddGradient, x: Tensor, grad: Tensor, total: Total) -> None:
    if total.is_new:
        total.values.zero_()
    add_gradient(total.values, x.flatten(0, -2), grad.flatten(0, -2))
