"""Expert parallelism: each token goes to the rank that has its expert, and comes back. None is ever dropped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.backends.generic import Backend, GroupedProduct, GroupSizes
from manyheads.parallel.group import Group
from manyheads.parallel.parameters import ZEROS, Init, new_expert_parameter

Compute = Callable[[Tensor, Tensor], Tensor]  # from rows in the order of this rank's experts, and each one's count


class ExpertLinear(nn.Module):
    """A linear layer for each of this rank's experts. The weight is [experts, outputs, inputs], or `is_transposed`."""

    parts: dict[str, int] = {}  # as a `Matrix` has them
    packed: GroupedProduct | None = None  # takes the weight's place in decoding

    def __init__(
        self, shape: tuple[int, int, int], init: Init, group: Group, backend: Backend, bias: bool, is_transposed: bool
    ) -> None:
        super().__init__()
        self.backend, self.is_transposed = backend, is_transposed
        self.weight = new_expert_parameter(shape, init, group)
        self.bias = new_expert_parameter((shape[0], shape[2 if is_transposed else 1]), ZEROS, group) if bias else None

    def pack(self) -> None:
        """Prepare for decoding, once the weight is loaded."""
        self.packed = self.backend.fixed_grouped_linear(self._by_output().detach())

    def forward(self, x: Tensor, sizes: GroupSizes) -> Tensor:
        if self.packed:
            return self.packed(x, self.bias, sizes)
        return self.backend.grouped_linear(x, self._by_output(), self.bias, sizes)

    def _by_output(self) -> Tensor:
        return self.weight.mT if self.is_transposed else self.weight


def count_by_expert(chosen: Tensor, experts: int) -> Tensor:
    """`bincount` would wait for the device."""
    return chosen.new_zeros(experts).index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())


def through_experts(
    rows: Tensor, chosen: Tensor, experts: int, compute: Compute, group: Group, backend: Backend
) -> Tensor:
    """[rows, d_model] and each row's expert -> [rows, d_model]"""

    def on_their_ranks(rows: Tensor) -> Tensor:
        if group.size == 1:
            return compute(rows, counts)
        one_each, own = [1] * group.size, counts.view(group.size, -1)
        arriving = group.all_to_all(own, one_each, one_each)  # [ranks, experts of this one]
        sent, received = backend.read_counts(torch.stack([own.sum(1), arriving.sum(1)]), len(rows))
        rows = _AllToAll.apply(rows, group, sent, received)
        owners = torch.repeat_interleave(arriving.flatten(), output_size=len(rows)) % own.shape[1]
        rows = _while_sorted(rows, owners, lambda rows: compute(rows, arriving.sum(0)))
        return _AllToAll.apply(rows, group, received, sent)

    counts = count_by_expert(chosen, experts)
    return _while_sorted(rows, chosen, on_their_ranks)


def _while_sorted(rows: Tensor, keys: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    order = keys.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return _Permute.apply(work(_Permute.apply(rows, order, inverse)), inverse, order)


class _Permute(torch.autograd.Function):
    """Autograd would not know that no row repeats, and would add the gradients into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
        ctx.way_back = group, received, sent
        return group.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        group, *counts = ctx.way_back
        return group.all_to_all(grad, *counts), None, None, None
