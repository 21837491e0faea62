"""Dropout whose mask depends on (seed, step, place in the model, token's offset in the step) and nothing else.

So every layout draws the same masks, a recomputed layer draws them again, and there is no random state to save.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads.model.batch import Tokens
from manyheads.model.compiling import compiled
from manyheads.model.noise import mix, noise_key

_LEVELS = 1 << 16  # each element draws 16 bits


class Place:
    """Where in the model a mask is drawn. Its key is a tensor, so that one compiled graph serves every layer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = torch.from_numpy(np.array(noise_key(name) % (1 << 32)))


def dropout(x: Tensor, rate: float, tokens: Tokens, place: Place, add_to: Tensor | None = None) -> Tensor:
    """[tokens, features] -> the same, plus `add_to` if given."""
    if not rate or tokens.noise is None:
        return x if add_to is None else add_to + x
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    scale = _LEVELS / (_LEVELS - threshold)
    if tokens.keys is None:
        keep = skip_ahead_mask(noise_key(*tokens.noise, place.name), tokens.offset, len(x), x.shape[1], threshold)
        return _Masked.apply(x, keep, scale, add_to)
    keep = compiled(hashed_mask)(place.key, tokens.keys, x.shape[1], threshold)
    return x * keep * scale if add_to is None else torch.addcmul(add_to, x, keep, value=scale)


class _Masked(torch.autograd.Function):
    """`x * keep * scale + add_to` for the CPU. Its kernels need the mask as floats, and that copy takes the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale, ctx.adds = scale, add_to is not None
        return _masked(x, keep, scale, x.new_zeros(()) if add_to is None else add_to)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (keep,) = ctx.saved_tensors
        return _masked(grad, keep, ctx.scale, grad.new_zeros(())), None, None, grad if ctx.adds else None


def _masked(x: Tensor, keep: Tensor, scale: float, add_to: Tensor) -> Tensor:
    result = keep.to(x.dtype)
    return torch.addcmul(add_to, x, result, value=scale, out=result)


def skip_ahead_mask(key: int, offset: int, tokens: int, features: int, threshold: int) -> Tensor:
    """For the CPU: raw bits from a generator that jumps to the first token's place in its stream."""
    words = -(-features // 4)
    bits = np.random.PCG64(key).advance(offset * words).random_raw((tokens, words))
    return torch.from_numpy((bits.view(np.uint16)[:, :features] >= threshold).view(np.uint8))


def hashed_mask(place_key: Tensor, token_keys: Tensor, features: int, threshold: int) -> Tensor:
    """For a GPU: a hash of each element's coordinates."""
    columns = mix(torch.arange(1, features + 1, device=token_keys.device))
    return mix(mix(token_keys + place_key)[:, None] ^ columns) % _LEVELS >= threshold
