"""Expert parallelism: each token goes to the rank that has its expert, and comes back. None is ever dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.backends.generic import Backend, GroupedProduct, GroupSizes
from manyheads.parallel.all_to_all import all_to_all
from manyheads.parallel.deferred import with_deferred_gradient
from manyheads.parallel.group import Group
from manyheads.parallel.parameters import ZEROS, Init, new_expert_parameter

Compute = Callable[[Tensor, Tensor], Tensor]  # from rows in the order of this rank's experts, and each one's count


class ExpertLinear(nn.Module):
    """A linear layer for each of this rank's experts. The weight is [experts, outputs, inputs], or `is_transposed`."""

    parts: dict[str, int] = {}  # as a `Matrix` has them
    packed: GroupedProduct | None = None  # takes the weight's place in decoding
    defers = False  # its weight's gradient: see `deferred.py`

    def __init__(
        self, shape: tuple[int, int, int], init: Init, group: Group, backend: Backend, bias: bool, is_transposed: bool
    ) -> None:
        super().__init__()
        self.backend = backend
        self.is_transposed = is_transposed
        self.weight = new_expert_parameter(shape, init, group)
        outputs = shape[2] if is_transposed else shape[1]
        self.bias = new_expert_parameter((shape[0], outputs), ZEROS, group) if bias else None

    def pack(self) -> None:
        """Lay the weight out for decoding, once it is loaded."""
        self.packed = self.backend.fixed_grouped_linear(self._by_output().detach())

    def forward(self, x: Tensor, sizes: GroupSizes) -> Tensor:
        """Apply each expert's layer to its rows of x, which are in the experts' order with these counts."""
        if self.packed:
            return self.packed(x, self.bias, sizes)
        if not (self.defers and self.weight.requires_grad and torch.is_grad_enabled()):
            return self.backend.grouped_linear(x, self._by_output(), self.bias, sizes)
        y = self.backend.grouped_linear(x, self._by_output().detach(), self.bias, sizes)
        return with_deferred_gradient(y, x, self.weight, partial(self._add_gradient, sizes))

    def _add_gradient(self, sizes: GroupSizes, totals: Tensor, x: Tensor, grad: Tensor) -> None:
        """Add each expert's gradient to its sum, from the rows that it was given and their gradient."""
        counts = self.backend.read_counts(sizes, len(x)) if isinstance(sizes, Tensor) else sizes
        left, right = (x, grad) if self.is_transposed else (grad, x)
        for total, of_left, of_right in zip(totals, left.split(counts), right.split(counts), strict=True):
            if len(of_left):
                self.backend.add_outer_products_(total, of_left, of_right)

    def _by_output(self) -> Tensor:
        """Return the weight as [experts, outputs, inputs]."""
        return self.weight.mT if self.is_transposed else self.weight


def count_by_expert(chosen: Tensor, experts: int) -> Tensor:
    """Return how many times each expert's number is in `chosen`, [experts]. `bincount` would wait for the device."""
    return chosen.new_zeros(experts).index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())


def through_experts(
    rows: Tensor, chosen: Tensor, experts: int, compute: Compute, group: Group, backend: Backend
) -> Tensor:
    """Have each row computed by its chosen expert, on whichever rank has that, and return them in their order.

    The rows and the result are [rows, d_model], and `chosen` is [rows]. Every rank of the group must call this.
    """

    def on_expert_ranks(rows: Tensor) -> Tensor:
        """Send rows that are sorted by expert to their experts' ranks, and return what those compute."""
        if group.size == 1:
            return compute(rows, counts)
        one_each = [1] * group.size
        leaving = counts.view(group.size, -1)  # [ranks, experts of each]
        arriving = group.all_to_all(leaving, one_each, one_each)  # [ranks, experts of this one]
        sent, received = backend.read_counts(torch.stack([leaving.sum(1), arriving.sum(1)]), len(rows))
        rows = all_to_all(rows, group, sent, received)
        owners = torch.repeat_interleave(arriving.flatten(), output_size=len(rows)) % leaving.shape[1]
        rows = _while_sorted(rows, owners, lambda rows: compute(rows, arriving.sum(0)))
        return all_to_all(rows, group, received, sent)

    counts = count_by_expert(chosen, experts)
    return _while_sorted(rows, chosen, on_expert_ranks)


def _while_sorted(rows: Tensor, keys: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    """Sort the rows by their keys, apply `work`, and return its rows in the first order."""
    order = keys.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return _Permute.apply(work(_Permute.apply(rows, order, inverse)), inverse, order)


class _Permute(torch.autograd.Function):
    """A reordering of rows, whose gradient is the inverse reordering.

    Autograd would not know that no row repeats, and would add the gradients into zeros.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return grad.index_select(0, inverse), None, None
