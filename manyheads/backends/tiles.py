"""Attention on a GPU with several sentences in each tile.

Flash attention gives each sentence tiles of 128 x 128 to itself, of which a sentence of 28 tokens fills 5%. These
kernels cut the packed tokens into tiles wherever the sentences end, and mask. They have run only in Triton's
interpreter, and never on a GPU.
"""

from typing import Any

import torch
from torch import Tensor

from manyheads.backends.generic import Offsets

_TILE = 64  # tokens of a program: the fewest that an H100's tensor cores take
_STEP = 32  # tokens of the other side that it takes at a time
_NARROWEST = 16  # of a product in Triton


def attend(queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets) -> Tensor:
    """Do what `Backend.attend` does, for keys and values of one size."""
    output, _ = forward(queries, keys, values, offsets.cu_seqlens_q, offsets.cu_seqlens_k, *offsets.reach)
    return output


@torch.library.custom_op("manyheads::tiled_attention", mutates_args=())
def forward(
    queries: Tensor, keys: Tensor, values: Tensor, q_starts: Tensor, k_starts: Tensor, back: int, ahead: int
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the logarithms of its softmaxes' denominators, [heads, queries]."""
    from manyheads.backends import tile_kernels

    output, normalisers = _room_for_outputs(queries)
    inputs = _inputs(queries, keys, values, q_starts, k_starts, back, ahead)
    _launch(tile_kernels.forward, queries, *inputs, output, normalisers)
    return output, normalisers


@torch.library.custom_op("manyheads::tiled_attention_backward", mutates_args=())
def backward(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    output: Tensor,
    normalisers: Tensor,
    grad: Tensor,
    back: int,
    ahead: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, the keys and the values, from that of attention's output."""
    from manyheads.backends import tile_kernels

    grad = grad.contiguous()
    grad_q, grad_k, grad_v = _room_for_gradients(queries, keys, values)
    means = torch.empty_like(normalisers)
    inputs = _inputs(queries, keys, values, q_starts, k_starts, back, ahead)
    _launch(tile_kernels.backward_of_queries, queries, *inputs, output, normalisers, grad, means, grad_q)
    _launch(tile_kernels.backward_of_keys, keys, *inputs, normalisers, grad, means, grad_k, grad_v)
    return grad_q, grad_k, grad_v


def _inputs(
    queries: Tensor, keys: Tensor, values: Tensor, q_starts: Tensor, k_starts: Tensor, back: int, ahead: int
) -> list[Any]:
    """Return the arguments that all three kernels begin with."""
    strided: list[Any] = []
    for projection in (queries, keys, values):
        x = projection if projection.stride(2) == 1 else projection.contiguous()
        strided += [x, x.stride(0), x.stride(1)]
    counts = (len(q_starts) - 1, len(queries), len(keys))
    return [*strided, q_starts, k_starts, *counts, back, ahead, queries.shape[2] ** -0.5]


def _launch(kernel: Any, tiled: Tensor, *arguments: Any) -> None:
    """Run a program for each head of each tile of `tiled`."""
    tokens, heads, size = tiled.shape
    width = max(1 << (size - 1).bit_length(), _NARROWEST)
    programs = (-(-tokens // _TILE), heads)
    kernel[programs](*arguments, HEADS=heads, SIZE=size, WIDTH=width, TILE=_TILE, STEP=_STEP, num_stages=2)


def _room_for_outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return empty tensors for the two results of `forward`."""
    tokens, heads, _size = queries.shape
    return queries.new_empty(queries.shape), queries.new_empty(heads, tokens, dtype=torch.float32)


def _room_for_gradients(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return empty tensors for the three results of `backward`."""
    return queries.new_empty(queries.shape), keys.new_empty(keys.shape), values.new_empty(values.shape)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    """Keep the inputs and the results of `forward` for its backward pass."""
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.reach = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradient of each argument of `forward`, from what `_save` kept."""
    grad_q, grad_k, grad_v = backward(*ctx.saved_tensors, grad, *ctx.reach)
    return grad_q, grad_k, grad_v, None, None, None, None


forward.register_fake(_room_for_outputs)
forward.register_autograd(_gradients, setup_context=_save)
backward.register_fake(_room_for_gradients)
