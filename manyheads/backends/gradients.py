"""A way for a backward pass to add a weight's gradient straight to the step's fp32 sum.

Otherwise the gradient is rounded to 16 bits and written out, only to be read again and added. A function that takes
this way gives autograd no gradient for the weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Total(NamedTuple):
    """The tensor in which a weight's gradients add up over a step."""

    values: Tensor  # fp32, of the weight's shape
    is_new: bool  # it holds no values yet, so write it and do not add to it


def offer_total(parameter: nn.Parameter, claim: Callable[[], Total | None]) -> None:
    """Let backward passes find the sum of this parameter's gradients, by calling `claim`.

    Outside a training step, `claim` returns None.
    """
    parameter.claim_total = claim  # type: ignore[attr-defined]


def parameter_of(weight: Tensor | None) -> nn.Parameter | None:
    """Return the parameter that `weight` is, or is the transpose of. Return None if there is none."""
    if weight is None or isinstance(weight, nn.Parameter):
        return weight
    base = weight._base
    if isinstance(base, nn.Parameter) and base.shape == weight.shape[::-1] and base.stride() == weight.stride()[::-1]:
        return base
    return None


def claim_total(parameter: nn.Parameter | None) -> Total | None:
    """Return the parameter's total, which the caller must then write.

    There is none if a hook awaits the gradient, or if this backward pass is one of `torch.autograd.grad`, which leaves
    the parameters' sums alone.
    """
    if parameter is None or parameter._backward_hooks or not hasattr(parameter, "claim_total"):
        return None
    is_whole_backward_pass = torch.autograd._is_checkpoint_valid()  # it is how torch's own checkpointing asks
    return parameter.claim_total() if is_whole_backward_pass else None
