"""Layers split over a tensor group, as in Megatron-LM. With a group of one they are ordinary layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.backends.capped import capped
from manyheads.backends.generic import Backend, Product
from manyheads.parallel.deferred import AddGradient, with_deferred_gradient
from manyheads.parallel.group import Group
from manyheads.parallel.parameters import ZEROS, Init, marked, new_parameter
from manyheads.parallel.sequence import gathered, scattered, shard_of_sum

_ROW_MULTIPLE = 8  # tensor cores need it
_EXACT_LOGITS = 8  # of each token, on each tensor rank


class _CopyToGroup(torch.autograd.Function):
    """The identity, whose gradient is multiplied by `share` and summed over the group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, share: float) -> Tensor:
        ctx.group = group
        ctx.share = share
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.sum_((grad * ctx.share).contiguous()), None, None


class _ReduceFromGroup(torch.autograd.Function):
    """The sum over the group, whose gradient passes back unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return group.sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _TimesGathered(torch.autograd.Function):
    """A linear layer over every rank's tokens, from this rank's shard of them.

    It keeps only the shard, and gathers the tokens again for the weight's gradient.
    """

    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: Tensor, bias: Tensor | None, matrix: "Matrix") -> Tensor:
        ctx.save_for_backward(shard if weight.requires_grad else None, weight)
        ctx.matrix = matrix
        ctx.bias_learns = bias is not None and bias.requires_grad
        return matrix.linear(gathered(shard, matrix.group), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shard, weight = ctx.saved_tensors
        matrix = ctx.matrix
        grad = grad.contiguous()
        grad_weight = None if shard is None else matrix.backend.outer_products(grad, gathered(shard, matrix.group))
        grad_shard = scattered(matrix.linear(grad, weight.T), matrix.group, sums=True)
        grad_bias = grad.sum(0) if ctx.bias_learns else None
        return grad_shard, grad_weight, grad_bias, None


def copy_to_group(x: Tensor, group: Group) -> Tensor:
    """Hand the same `x` to each rank's part of a layer; their gradients add up."""
    return _CopyToGroup.apply(x, group, 1.0) if group.size > 1 else x


def with_one_gradient(x: Tensor, group: Group) -> Tensor:
    """Return `x`, with its gradient averaged over the group, for work that every rank repeats.

    A GPU may round that work differently each time, and the ranks would drift apart.
    """
    return _CopyToGroup.apply(x, group, 1 / group.size) if group.size > 1 else x


def reduce_from_group(x: Tensor, group: Group) -> Tensor:
    """Return the sum of every rank's `x`. Its gradient passes back to each unchanged."""
    return _ReduceFromGroup.apply(x, group) if group.size > 1 else x


class Matrix(nn.Module):
    """A weight that multiplies each token: [outputs, inputs], or `is_transposed`."""

    weight: nn.Parameter
    is_transposed = False
    parts: dict[str, int] = {}  # if it is several projections in one: the rows of each, which repeat in turn
    packed: Product | None = None  # takes the weight's place in decoding
    is_int8 = False
    takes_shards = False  # under sequence parallelism, its side that is not split has only this rank's tokens
    in_training: Callable[..., Tensor] | None = None  # another `linear` than the backend's
    defers = False  # its weight's gradient: see `deferred.py`

    def __init__(self, group: Group, backend: Backend) -> None:
        super().__init__()
        self.group = group
        self.backend = backend
        self.lora: nn.Module | None = None  # adds to the product of the same input: see `lora.py`

    def pack(self) -> None:
        """Lay the weight out for decoding, once it is loaded."""
        self.packed = self.backend.fixed_linear(self._by_output().detach())

    def round_to_int8(self) -> None:
        """Round a copy of the weight to int8 for decoding, in place of `pack`."""
        self.packed = self.backend.int8_linear(self._by_output().detach())
        self.is_int8 = True

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return x times this rank's weight, plus the bias and any LoRA term."""
        y = self.packed(x, bias) if self.packed else self._times_weight(self.linear, x, bias, self._add_gradient)
        return y if self.lora is None else self.lora(x, y)

    def _times_weight(self, product: Callable, x: Tensor, bias: Tensor | None, add_gradient: AddGradient) -> Tensor:
        """Return `product(x, weight, bias)`. If the weight's gradient is deferred, `add_gradient` will make it."""
        if not (self.defers and self.weight.requires_grad and torch.is_grad_enabled()):
            return product(x, self._by_output(), bias)
        return with_deferred_gradient(product(x, self._by_output().detach(), bias), x, self.weight, add_gradient)

    def _add_gradient(self, total: Tensor, x: Tensor, grad: Tensor) -> None:
        self.backend.add_outer_products_(total, *((x, grad) if self.is_transposed else (grad, x)))

    def _add_gradient_of_gathered(self, total: Tensor, shard: Tensor, grad: Tensor) -> None:
        self._add_gradient(total, gathered(shard, self.group), grad)

    def times_gathered(self, shard: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Gather every rank's shard of the tokens, and return them all times `weight`, plus the bias."""
        return _TimesGathered.apply(shard, weight, bias, self)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`, by `in_training` if that is set and in force, and else by the backend."""
        if self.training and self.in_training:
            return self.in_training(x, weight, bias)
        return self.backend.linear(x, weight, bias)

    def _by_output(self) -> Tensor:
        """Return the weight as [outputs, inputs]."""
        return self.weight.T if self.is_transposed else self.weight


class ColumnParallelLinear(Matrix):
    """A linear layer whose outputs are split over a group: [tokens, inputs] -> [tokens, this rank's outputs].

    The weight is [outputs, inputs].
    """

    def __init__(
        self, inputs: int, outputs: int, init: Init, group: Group, backend: Backend, bias: bool = False
    ) -> None:
        super().__init__(group, backend)
        self.weight = new_parameter((outputs, inputs), init, group)
        self.bias = new_parameter((outputs,), ZEROS, group) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.takes_shards:
            return self.times(copy_to_group(x, self.group), self.bias)
        y = self._times_weight(self.times_gathered, x, self.bias, self._add_gradient_of_gathered)
        return y if self.lora is None else y + self.times_gathered(*self.lora(x))


class RowParallelLinear(Matrix):
    """A linear layer whose inputs are split over a group: [tokens, this rank's inputs] -> [tokens, outputs].

    The weight is [inputs, outputs], so that it is cut by rows too.
    """

    is_transposed = True

    def __init__(
        self, inputs: int, outputs: int, init: Init, group: Group, backend: Backend, bias: bool = False
    ) -> None:
        super().__init__(group, backend)
        self.weight = new_parameter((inputs, outputs), init, group)
        self.bias = new_parameter((outputs,), ZEROS) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.times(x, self.bias)
        if self.takes_shards:
            y = shard_of_sum(self.times(x), self.group)
            return y if self.bias is None else y + copy_to_group(self.bias, self.group)
        y = reduce_from_group(self.times(x), self.group)
        return y if self.bias is None else y.add_(self.bias)


class VocabParallelEmbedding(Matrix):
    """A [vocabulary, d_model] matrix, cut into equal parts by padding it with rows that stay zero."""

    cap: float | None = None  # on the logits

    def __init__(
        self, size: int, d_model: int, group: Group, backend: Backend, bias: bool = False, fixed_rows: int = 0
    ) -> None:
        super().__init__(group, backend)
        self.size = size
        rows = -(-size // (group.size * _ROW_MULTIPLE)) * _ROW_MULTIPLE
        self.first_id = group.rank * rows
        self.real_rows = min(max(size - self.first_id, 0), rows)
        self.weight = new_parameter((size, d_model), Init("normal", (d_model**-0.5,)), group, rows)
        marked(self.weight, fixed_rows=max(fixed_rows - self.first_id, 0))
        self.bias = new_parameter((size,), ZEROS, group, rows) if bias else None

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits of this rank's part of the vocabulary: [tokens, d_model] -> [tokens, this rank's rows]."""
        return self.capped(self.times(x, self.bias))

    def capped(self, logits: Tensor) -> Tensor:
        """Return plain logits as the model has them."""
        return capped(logits, self.cap)

    def forward(self, use: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Return `use(self, *arguments)`.

        Every use of the matrix comes through here, because ZeRO 3 gathers weights around `forward`.
        """
        return use(self, *arguments)

    def gather(self, logits: Tensor) -> Tensor:
        """Join the ranks' logits, on every rank: [tokens, this rank's rows] -> [tokens, every rank's rows]."""
        if self.group.size == 1:
            return logits
        after = (self.group.size - 1) * logits.shape[1] - self.first_id
        return reduce_from_group(F.pad(logits, (self.first_id, after)), self.group)

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's row here (0 if another rank has it), and whether this rank has it."""
        rows = ids - self.first_id
        here = (rows >= 0) & (rows < self.real_rows)
        return rows.where(here, 0), here


def look_up(vocabulary: VocabParallelEmbedding, ids: Tensor) -> Tensor:
    """Return each id's embedding, from whichever rank has it: [tokens] -> [tokens, d_model]."""
    weight = vocabulary.weight
    backend = vocabulary.backend
    if vocabulary.group.size == 1:
        return backend.look_up(weight, ids)
    rows, here = vocabulary.locate(ids)
    return reduce_from_group(backend.look_up(weight, rows).where(here[:, None], 0), vocabulary.group)


def log_probabilities(vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    """Return the log-softmax of x's logits on every rank: [tokens, d_model] -> fp32 [tokens, whole vocabulary].

    It is for decoding, and has no gradient.
    """
    backend = vocabulary.backend
    logits = vocabulary.logits(x)
    exact = None
    # Few bits round a large logit enough to tip a search, so the likeliest are computed again.
    if logits.element_size() == 2 or vocabulary.is_int8:
        _, rows = backend.top_k(logits[:, : vocabulary.real_rows], min(_EXACT_LOGITS, vocabulary.real_rows))
        values = (F.embedding(rows, vocabulary.weight).float() * x[:, None]).sum(2)
        exact_values = values if vocabulary.bias is None else values + vocabulary.bias[rows]
        exact = (rows, vocabulary.capped(exact_values))
    if vocabulary.group.size == 1:
        return backend.log_softmax(logits, vocabulary.size, exact)
    own_logits = logits if exact is None else logits.float().scatter_(1, *exact)
    return backend.log_softmax(vocabulary.gather(own_logits), vocabulary.size)
