"""Random bits that depend on their coordinates and nothing else."""

import hashlib
from typing import TypeVar

import numpy as np
import torch

Integers = TypeVar("Integers", np.ndarray, torch.Tensor)


def noise_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=7).digest())


def is_hashed(device: torch.device) -> bool:
    """A CPU is quicker with a generator that skips ahead, and a GPU with a hash."""
    return device.type != "cpu"


def token_keys(noise: tuple[int, int], offset: int, count: int) -> np.ndarray:
    """For the tokens from `offset` of the step that `noise` names."""
    high, low = divmod(noise_key(*noise), 1 << 28)
    return mix(mix(np.arange(offset, offset + count) + low) + high)


def mix(x: Integers) -> Integers:
    """A 32-bit hash in int64, where no product overflows."""
    for _ in range(2):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    x = x & 0xFFFFFFFF
    return x ^ (x >> 16)
