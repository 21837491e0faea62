"""Dropout whose mask depends on (seed, step, place in the model, token's offset in the step) and nothing else.

So every layout draws the same masks, a recomputed layer draws them again, and there is no random state to save.
"""

import functools
import hashlib
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from manyheads.model.batch import Tokens

log = logging.getLogger(__name__)

_LEVELS = 1 << 16  # each element draws 16 bits


def noise_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=7).digest())


def dropout(x: Tensor, rate: float, tokens: Tokens, place: str, add_to: Tensor | None = None) -> Tensor:
    """[tokens, features] -> the same, plus `add_to` if given."""
    if not rate or tokens.noise is None:
        return x if add_to is None else add_to + x
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    draw = skip_ahead_mask if x.device.type == "cpu" else fused_hashed_mask(x.device)
    keep = draw(noise_key(*tokens.noise, place), tokens.offset, x.detach(), threshold)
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
def fused_hashed_mask(device: torch.device) -> Callable[[int, int, Tensor, int], Tensor]:
    """Compiled into one kernel if that works here, as a trial shows. The mask is the same either way."""
    compiled = torch.compile(hashed_mask, dynamic=True)
    try:
        compiled(noise_key("trial"), 5, torch.empty(7, 24, device=device), 3)
    except Exception as error:  # no compiler, no Python headers, or a GPU too old for Triton
        log.info("Dropout is not fused, because it cannot be compiled here (%s)", type(error).__name__)
        return hashed_mask
    return compiled
