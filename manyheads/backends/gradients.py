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


Write = Callable[[Total], None]


def offer_total(parameter: nn.Parameter, claim: Callable[[], Total | None], defer: Callable[[Write], bool]) -> None:
    """Let backward passes find the sum of this parameter's gradients, by calling `claim`, or write it later by `defer`.

    Outside a training step, `claim` returns None. `defer` returns whether it will have the writing done.
    """
    parameter.claim_total = claim  # type: ignore[attr-defined]
    parameter.defer_total = defer  # type: ignore[attr-defined]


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
    if parameter is None or not _is_on_offer(parameter):
        return None
    return parameter.claim_total()  # type: ignore[attr-defined]


def defer_total(parameter: nn.Parameter, write: Write) -> bool:
    """Have `write` be called with the parameter's total after this backward pass, and return whether it will be."""
    return _is_on_offer(parameter) and parameter.defer_total(write)  # type: ignore[attr-defined]


def _is_on_offer(parameter: nn.Parameter) -> bool:
    if parameter._backward_hooks or not hasattr(parameter, "claim_total"):
        return False
    return torch.autograd._is_checkpoint_valid()  # it is how torch's own checkpointing asks for a whole backward pass
