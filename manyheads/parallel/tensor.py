"""Layers split over a tensor group, as in Megatron-LM. With a group of one they are ordinary layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ZEROS, Init, new_parameter

_ROW_MULTIPLE = 8  # tensor cores need it


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum_(grad.clone(memory_format=torch.contiguous_format)), None


class _SumParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return group.sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def fan_out(x: Tensor, group: Group) -> Tensor:
    """Hand the same `x` to each rank's part of a layer; their gradients add up."""
    return _FanOut.apply(x, group) if group.size > 1 else x


def sum_parts(x: Tensor, group: Group) -> Tensor:
    return _SumParts.apply(x, group) if group.size > 1 else x


class Matrix(nn.Module):
    """A weight that multiplies each token: [outputs, inputs], or `is_transposed`."""

    weight: nn.Parameter
    is_transposed = False
    packed: Tensor | None = None

    def pack(self) -> None:
        """For decoding on a CPU. Each product would otherwise lay the matrix out anew, for only a few tokens."""
        self.packed = torch.ops.mkldnn._reorder_linear_weight(
            self.weight.T.contiguous() if self.is_transposed else self.weight
        )

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.packed is not None:
            return torch.ops.mkldnn._linear_pointwise(x, self.packed, bias, "none", [], "")
        return F.linear(x, self.weight.T if self.is_transposed else self.weight, bias)


class SplitOutputLinear(Matrix):
    """[tokens, inputs] -> [tokens, this rank's outputs]. The weight is [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, init: Init, group: Group, bias: bool = False) -> None:
        super().__init__()
        self.group = group
        self.weight = new_parameter((outputs, inputs), init, group)
        self.bias = new_parameter((outputs,), ZEROS, group) if bias else None

    def forward(self, x: Tensor, activation: Callable[[Tensor], Tensor] = lambda y: y) -> Tensor:
        """The activation is applied here so that it may work in place: ZeRO 3 forbids that on a module's output."""
        return activation(self.times(fan_out(x, self.group), self.bias))


class SplitInputLinear(Matrix):
    """[tokens, this rank's inputs] -> [tokens, outputs]. The weight is [inputs, outputs], to be cut by rows too."""

    is_transposed = True

    def __init__(self, inputs: int, outputs: int, init: Init, group: Group, bias: bool = False) -> None:
        super().__init__()
        self.group = group
        self.weight = new_parameter((inputs, outputs), init, group)
        self.bias = new_parameter((outputs,), ZEROS) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = sum_parts(self.times(x), self.group)
        return y if self.bias is None else y.add_(self.bias)


class SplitVocabulary(Matrix):
    """A [vocabulary, d_model] matrix, cut into equal parts by padding it with rows that stay zero."""

    def __init__(self, size: int, d_model: int, group: Group) -> None:
        super().__init__()
        self.size, self.group = size, group
        rows = -(-size // (group.size * _ROW_MULTIPLE)) * _ROW_MULTIPLE
        self.first_id = group.rank * rows
        self.real_rows = min(max(size - self.first_id, 0), rows)
        self.weight = new_parameter((size, d_model), Init("normal", (d_model**-0.5,)), group, rows)

    def forward(self, use: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Every use of the matrix comes through here, because ZeRO 3 gathers weights around `forward`."""
        return use(self, *arguments)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row here (0 if another rank has it), and whether this rank has it."""
        rows = ids - self.first_id
        here = (rows >= 0) & (rows < self.real_rows)
        return rows * here, here


def look_up(vocabulary: SplitVocabulary, ids: Tensor) -> Tensor:
    """[tokens] -> [tokens, d_model]"""
    weight = vocabulary.weight
    # Where the rows' gradients can be added to one that is there, a CPU is spared a whole matrix of zeros.
    sparse = weight.is_cpu and weight.dtype == torch.float32 and weight.grad is not None
    if vocabulary.group.size == 1:
        return F.embedding(ids, weight, sparse=sparse)
    rows, here = vocabulary.locate(ids)
    return sum_parts(F.embedding(rows, weight, sparse=sparse) * here[:, None], vocabulary.group)


def log_probabilities(vocabulary: SplitVocabulary, x: Tensor) -> Tensor:
    """[tokens, d_model] -> fp32 [tokens, whole vocabulary], on every rank. For decoding: it has no gradient."""
    logits = vocabulary.times(x)
    if vocabulary.group.size > 1:
        after = (vocabulary.group.size - 1) * logits.shape[1] - vocabulary.first_id
        logits = vocabulary.group.sum_(F.pad(logits, (vocabulary.first_id, after)))
    logits[:, vocabulary.size :] = -torch.inf  # cutting the padding off first would cost a copy
    return logits.log_softmax(-1, dtype=torch.float32)[:, : vocabulary.size]
