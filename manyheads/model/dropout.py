"""Dropout whose mask depends on (seed, step, place in the model, token's offset in the step) and nothing else.

So every layout draws the same masks, a recomputed layer draws them again, and there is no random state to save.
"""

import functools
import hashlib
import importlib.util
import os
import shutil
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from manyheads.model.batch import Tokens

_LEVELS = 1 << 16  # each element draws 16 bits


def noise_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=7).digest())


def dropout(x: Tensor, rate: float, tokens: Tokens, place: str, add_to: Tensor | None = None) -> Tensor:
    """[tokens, features] -> the same, plus `add_to` if given."""
    if not rate or tokens.noise is None:
        return x if add_to is None else add_to + x
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    draw = skip_ahead_mask if x.device.type == "cpu" else _fused_hashed_mask()
    keep = draw(noise_key(*tokens.noise, place), tokens.offset, x, threshold)
    scale = _LEVELS / (_LEVELS - threshold)
    return x * keep * scale if add_to is None else torch.addcmul(add_to, x, keep, value=scale)


def skip_ahead_mask(key: int, offset: int, like: Tensor, threshold: int) -> Tensor:
    """For the CPU: raw bits from a generator that jumps to the first token's place in its stream."""
    tokens, features = like.shape
    words = -(-features // 4)
    bits = np.random.PCG64(key).advance(offset * words).random_raw((tokens, words))
    return torch.from_numpy((bits.view(np.uint16)[:, :features] >= threshold).view(np.uint8))


def hashed_mask(key: int, offset: int, like: Tensor, threshold: int) -> Tensor:
    """For a GPU: a hash of each element's coordinates."""
    token = torch.arange(like.shape[0], device=like.device) + offset
    feature = torch.arange(like.shape[1], device=like.device)
    row = _mix(_mix(token + key % (1 << 28)) + key // (1 << 28))
    return _mix(row[:, None] ^ _mix(feature + 1)) % _LEVELS >= threshold


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash in int64, where no product overflows."""
    for _ in range(2):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    x = x & 0xFFFFFFFF
    return x ^ (x >> 16)


@functools.cache
def _fused_hashed_mask() -> Callable[[int, int, Tensor, int], Tensor]:
    compiler = any(shutil.which(name) for name in (os.environ.get("CC", ""), "gcc", "clang"))
    can_compile = compiler and importlib.util.find_spec("triton") is not None
    return torch.compile(hashed_mask, dynamic=True) if can_compile else hashed_mask
