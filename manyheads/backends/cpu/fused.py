"""A CPU with a C++ compiler: the work between the matrix products, each in one pass and in fp32 registers."""

from typing import Any

import torch
from torch import Tensor

from manyheads.backends.cpu import matrices
from manyheads.backends.cpu.eager import CpuBackend
from manyheads.backends.cpu.library import SUFFIXES, call, has_kernel, load_library
from manyheads.backends.generic import Backend, Offsets
from manyheads.backends.gradients import Total
from manyheads.backends.noise import Noise, NoiseSite, mask_generator, threshold_and_scale
from manyheads.backends.softmax import Summing
from manyheads.config.model import ModelConfig

_LONGEST_PACKED = 256  # a sentence's scores must stay in the cache
_MOST_TOP = 32  # the kernel keeps the largest values so far in a sorted list
_NORM_ROWS = 128  # that one thread sums a norm's gradients over, so that the result does not depend on the threads


def fastest_cpu_backend() -> CpuBackend:
    """Return the backend with our C++ kernels if they can be built here, and else the one with torch alone."""
    return FusedCpuBackend() if load_library() else CpuBackend()


class FusedCpuBackend(CpuBackend):
    """The CPU backend with our C++ kernels, for fp32 and bf16. Other types go the way of `CpuBackend`."""

    @property
    def _has_products(self) -> bool:
        """Whether our own bf16 products are the fastest here. With AMX, oneDNN's are."""
        return has_kernel("product", torch.bfloat16) and not self._has_amx

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (self._has_products and matrices.can_multiply(x, weight)):
            return super().linear(x, weight, bias)
        if torch.is_grad_enabled():
            return matrices.Bf16Linear.apply(x, weight, bias)
        return matrices.linear(x, weight, bias)

    def add_outer_products_(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self._has_products and left.dtype == torch.bfloat16:
            matrices.write_outer_products(Total(total, is_new=False), left, right)
        else:
            super().add_outer_products_(total, left, right)

    def for_decoding(self) -> Backend:
        from manyheads.backends.cpu.decoding import DecodingCpuBackend  # it is a subclass of this one

        return DecodingCpuBackend()

    def longest_packed(self, model: ModelConfig, dtype: torch.dtype) -> int:
        is_plain = not model.attention_dropout and model.positions.cls.acts_on != "scores"
        return _LONGEST_PACKED if is_plain and dtype in SUFFIXES else 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
        return _Attention.apply(queries, keys, values, offsets)

    def attend_in_rows(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if queries.dtype not in SUFFIXES:
            return super().attend_in_rows(queries, keys, values, mask)
        return attend_in_rows(queries, keys, values, mask)

    def dropout(self, x: Tensor, rate: float, noise: Noise, place: NoiseSite, add_to: Tensor | None = None) -> Tensor:
        if x.dtype not in SUFFIXES or x.shape[1] % 4:
            return super().dropout(x, rate, noise, place, add_to)
        threshold, scale = threshold_and_scale(rate)
        state = mask_generator(noise, place, x.shape[1]).state["state"]
        generator = state["state"].to_bytes(16, "little") + state["inc"].to_bytes(16, "little")
        bits = torch.empty(-(-x.numel() // 8), dtype=torch.uint8)
        call("draw_mask", bits, x.numel(), generator, threshold)
        return _Masked.apply(x, bits, scale, add_to)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
        if x.dtype not in SUFFIXES:
            return super().layer_norm(x, weight, bias, eps)
        return _LayerNorm.apply(x, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        if x.dtype not in SUFFIXES or weight.dtype != x.dtype:
            return super().rms_norm(x, weight, eps)
        return _RmsNorm.apply(x, weight, eps)

    def gated(self, x: Tensor, kind: str) -> Tensor:
        if x.dtype not in SUFFIXES:
            return super().gated(x, kind)
        return _Gated.apply(x, kind)

    def rotate(self, x: Tensor, sinusoids: Tensor) -> Tensor:
        if x.dtype not in SUFFIXES or sinusoids.requires_grad:  # the kernel gives the angles no gradient
            return super().rotate(x, sinusoids)
        return _Rotation.apply(x, sinusoids)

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
        logits = logits.contiguous()
        by_row = [values.contiguous() for values in (normalisers, scales, labels)]
        call("softmax_gradient", logits, *logits.shape, classes, *by_row, float(pull))
        return logits

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if x.dtype not in SUFFIXES or not 0 < k <= min(_MOST_TOP, x.shape[1]):
            return super().top_k(x, k)
        x = _dense_rows(x)
        values = x.new_empty(len(x), k)
        columns = torch.empty_like(values, dtype=torch.int64)
        call("top_k", x, x.stride(0), *x.shape, k, values, columns)
        return values, columns

    def log_softmax(self, logits: Tensor, classes: int, exact: tuple[Tensor, Tensor] | None = None) -> Tensor:
        if logits.dtype not in SUFFIXES:
            return super().log_softmax(logits, classes, exact)
        logits = _dense_rows(logits)
        replaced: list[Any] = [0, None, None]
        if exact is not None:
            columns, values = exact
            replaced = [columns.shape[1], columns.contiguous(), values.contiguous()]
        output = logits.new_empty(len(logits), classes, dtype=torch.float32)
        call("log_softmax", logits, logits.stride(0), *output.shape, *replaced, output)
        return output

    def pair_divergence(self, logits: Tensor, normalisers: Tensor, group: Summing) -> tuple[Tensor, Tensor]:
        if logits.dtype not in SUFFIXES:
            return super().pair_divergence(logits, normalisers, group)
        logits = _dense_rows(logits)
        divergences = torch.empty(len(logits), dtype=torch.float32)
        arguments: list[Any] = [logits, logits.stride(0), *logits.shape, normalisers.contiguous(), divergences]
        call("pair_divergence", *arguments, None)
        group.sum_(divergences)
        gradient = logits.new_empty(logits.shape)
        call("pair_divergence", *arguments, gradient)
        return divergences.sum(), gradient


def attend_in_rows(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """Attend over [rows, heads, width, size], with no gradient. It rounds as the kernel for packed tokens does."""
    rows, heads, count, d_k = queries.shape
    seen, d_v = values.shape[2:]
    if mask is None:
        mask = queries.new_zeros(seen)
    inputs = [_dense_rows(x) for x in (queries, keys, values, mask.expand(rows, heads, count, seen))]
    strides = torch.tensor([x.stride()[:3] for x in inputs])
    output = queries.new_empty(rows, count, heads, d_v)
    call("attention_in_rows", *inputs, strides, rows, heads, count, seen, d_k, d_v, causal, output)
    return output.transpose(1, 2)


def _strided(*tensors: Tensor) -> list[Any]:
    """Return a kernel's arguments for these [tokens, heads, size]: each tensor, then its first two strides.

    With the strides, a part of a fused projection need not be copied out.
    """
    arguments: list[Any] = []
    for tensor in tensors:
        x = _dense_rows(tensor)
        arguments += [x, x.stride(0), x.stride(1)]
    return arguments


def _dense_rows(x: Tensor) -> Tensor:
    """Return x, or a contiguous copy if the elements of its last axis are not neighbours in memory."""
    return x if x.stride(-1) == 1 else x.contiguous()


class _Attention(torch.autograd.Function):
    """Attention over packed tokens, by our kernel.

    The backward pass computes the weights again, so only the projections are kept.
    """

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
    """Dropout by a mask of packed bits, plus `add_to` if there is one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
        ctx.save_for_backward(bits)
        ctx.scale = scale
        return _masked(x, bits, scale, None if add_to is None else add_to.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (bits,) = ctx.saved_tensors
        grad_add_to = grad if ctx.needs_input_grad[3] else None
        return _masked(grad, bits, ctx.scale, None), None, None, grad_add_to


def _masked(x: Tensor, bits: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
    """Return x times `scale` where its bit is set and zero elsewhere, plus `add_to` if there is one."""
    y = x.new_empty(x.shape)
    call("masked", x.contiguous(), bits, add_to, x.numel(), scale, y)
    return y


class _LayerNorm(torch.autograd.Function):
    """Layer norm of [tokens, features], by our kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        y = torch.empty_like(x)
        call("layer_norm", x, weight, bias, *x.shape, eps, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        sums = x.new_zeros(-(-len(x) // _NORM_ROWS), 2, x.shape[1], dtype=torch.float32)
        call("layer_norm_backward", x, weight, grad.contiguous(), *x.shape, ctx.eps, _NORM_ROWS, grad_x, sums)
        grad_weight, grad_bias = sums.sum(0).to(x.dtype)
        return grad_x, grad_weight, grad_bias, None


class _RmsNorm(torch.autograd.Function):
    """RMSNorm over the last axis, by our kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        y = torch.empty_like(x)
        call("rms_norm", x, weight, x.numel() // len(weight), len(weight), eps, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = x.numel() // len(weight)
        grad_x = torch.empty_like(x)
        sums = x.new_zeros(-(-rows // _NORM_ROWS), len(weight), dtype=torch.float32)
        call("rms_norm_backward", x, weight, grad.contiguous(), rows, len(weight), ctx.eps, _NORM_ROWS, grad_x, sums)
        return grad_x, sums.sum(0).to(x.dtype), None


class _Gated(torch.autograd.Function):
    """The gated activation of `Backend.gated`, by our kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x)
        ctx.is_gelu = kind == "geglu"
        y = x.new_empty(len(x), x.shape[1] // 2)
        call("gated", x, None, y.numel(), ctx.is_gelu, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        call("gated", x, grad.contiguous(), grad.numel(), ctx.is_gelu, grad_x)
        return grad_x, None


class _Rotation(torch.autograd.Function):
    """The rotary positions of `Backend.rotate`, by our kernel. The gradient is turned the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sinusoids: Tensor) -> Tensor:
        ctx.sinusoids = sinusoids.float().contiguous()
        return _rotated(x, ctx.sinusoids, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotated(grad, ctx.sinusoids, -1.0), None


def _rotated(x: Tensor, sinusoids: Tensor, direction: float) -> Tensor:
    """Return x with each pair of features turned by its angle: forwards if `direction` is 1, and back if it is -1."""
    y = x.new_empty(x.shape)
    call("rotate", *_strided(x), *x.shape, sinusoids, direction, y)
    return y
