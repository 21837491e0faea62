"""A CPU with a C++ compiler: the work between the matrix products, each in one pass and in fp32 registers."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.cpu import matrices
from manyheads.backends.cpu.eager import CpuBackend
from manyheads.backends.cpu.library import SUFFIXES, call, has_kernel, load_library
from manyheads.backends.generic import Offsets
from manyheads.backends.gradients import Total
from manyheads.config.schema import ModelConfig

_LONGEST_PACKED = 256  # a sentence's scores must stay in the cache
_NORM_ROWS = 128  # that one thread sums a norm's gradients over, so that the result does not depend on the threads


def fastest_cpu_backend() -> CpuBackend:
    return FusedCpuBackend() if load_library() else CpuBackend()


class FusedCpuBackend(CpuBackend):
    """For fp32 and bf16. Other types go the way of `CpuBackend`."""

    @cached_property
    def _has_products(self) -> bool:
        """Whether our own bf16 products are the fastest here. With AMX, oneDNN's are."""
        return has_kernel("product", torch.bfloat16) and not torch.cpu.get_capabilities().get("amx_bf16")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (self._has_products and matrices.can_multiply(x, weight)):
            return super().linear(x, weight, bias)
        return (matrices.Linear.apply if torch.is_grad_enabled() else matrices.linear)(x, weight, bias)

    def add_outer_products_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self._has_products and left.dtype == torch.bfloat16:
            matrices.write_outer_products(Total(total, is_new=False), left, right)
        else:
            super().add_outer_products_(total, left, right)

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        is_plain = not model.attention_dropout and model.positions != "relative"
        return _LONGEST_PACKED if is_plain and dtype in SUFFIXES else 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        return _Attention.apply(queries, keys, values, offsets)

    def attend_in_rows(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if queries.dtype not in SUFFIXES:
            return super().attend_in_rows(queries, keys, values, mask)
        (rows, heads, count, d_k), (seen, d_v) = queries.shape, values.shape[2:]
        given = [_dense_rows(x) for x in (queries, keys, values, mask.expand(rows, heads, count, seen))]
        strides, output = torch.tensor([x.stride()[:3] for x in given]), queries.new_empty(rows, count, heads, d_v)
        call("attention_in_rows", *given, strides, rows, heads, count, seen, d_k, d_v, output)
        return output.transpose(1, 2)

    def _masked(self, x: Tensor, keep: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
        return (_Masked.apply if x.dtype in SUFFIXES else super()._masked)(x, keep, scale, add_to)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        return (_LayerNorm.apply if x.dtype in SUFFIXES else super().layer_norm)(x, weight, bias, eps)

    def gated(self, x: Tensor, kind: str) -> Tensor:
        return (_Gated.apply if x.dtype in SUFFIXES else super().gated)(x, kind)

    def rotate(self, x: Tensor, sinusoids: Tensor) -> Tensor:
        return (_Rotation.apply if x.dtype in SUFFIXES else super().rotate)(x, sinusoids)

    def log_sum_exp(self, logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        if logits.dtype not in SUFFIXES:
            return super().log_sum_exp(logits, classes)
        normalisers, peaks = torch.empty(2, len(logits), dtype=torch.float32)
        call("log_sum_exp", logits.contiguous(), *logits.shape, classes, normalisers, peaks)
        return normalisers, peaks

    def softmax_gradient(
        self, logits: Tensor, classes: int, normalisers: Tensor, scales: Tensor, labels: Tensor, pull: float
    ) -> Tensor:
        if logits.dtype not in SUFFIXES:
            return super().softmax_gradient(logits, classes, normalisers, scales, labels, pull)
        logits, *by_row = (part.contiguous() for part in (logits, normalisers, scales, labels))
        call("softmax_gradient", logits, *logits.shape, classes, *by_row, float(pull))
        return logits


def _strided(*tensors: Tensor) -> list[Any]:
    """Each [tokens, heads, size] with its strides, so that a part of a fused projection need not be copied out."""
    return [argument for x in map(_dense_rows, tensors) for argument in (x, *x.stride()[:2])]


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


class _Attention(torch.autograd.Function):
    """The backward pass computes the weights again, so only the projections are kept."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        sizes = (len(offsets.cu_seqlens_q) - 1, *queries.shape[1:], values.shape[2])
        ctx.extent = (*sizes, *offsets[:4], *offsets.window)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        call("attention", *_strided(queries, keys, values), *ctx.extent, output, None, None, None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [x.new_empty(x.shape) for x in inputs]
        call("attention", *_strided(*inputs), *ctx.extent, grad.contiguous(), *grads)
        return *grads, None


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
        ctx.save_for_backward(bits := torch.from_numpy(np.packbits(keep.numpy(), bitorder="little")))
        ctx.scale = scale
        return _masked(x, bits, scale, None if add_to is None else add_to.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (bits,) = ctx.saved_tensors
        return _masked(grad, bits, ctx.scale, None), None, None, grad if ctx.needs_input_grad[3] else None


def _masked(x: Tensor, bits: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
    call("masked", x.contiguous(), bits, add_to, x.numel(), scale, y := x.new_empty(x.shape))
    return y


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        ctx.eps = eps
        call("layer_norm", x, weight, bias, *x.shape, eps, y := torch.empty_like(x))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, sums = torch.empty_like(x), x.new_zeros(-(-len(x) // _NORM_ROWS), 2, x.shape[1], dtype=torch.float32)
        call("layer_norm_backward", x, weight, grad.contiguous(), *x.shape, ctx.eps, _NORM_ROWS, grad_x, sums)
        return grad_x, *sums.sum(0).to(x.dtype), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        ctx.save_for_backward(x := x.contiguous())
        ctx.is_gelu, y = kind == "geglu", x.new_empty(len(x), x.shape[1] // 2)
        call("gated", x, None, y.numel(), ctx.is_gelu, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        call("gated", x, grad.contiguous(), grad.numel(), ctx.is_gelu, grad_x := torch.empty_like(x))
        return grad_x, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sinusoids: Tensor) -> Tensor:
        ctx.sinusoids = sinusoids.float().contiguous()
        return _rotated(x, ctx.sinusoids, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotated(grad, ctx.sinusoids, -1.0), None


def _rotated(x: Tensor, sinusoids: Tensor, direction: float) -> Tensor:
    call("rotate", *_strided(x), *x.shape, sinusoids, direction, y := x.new_empty(x.shape))
    return y
