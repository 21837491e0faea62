"""Random bits that depend on their coordinates and nothing else.

A dropout mask follows from (seed, step, place in the model, token's offset in the step). So every layout draws the
same masks, a recomputed layer draws them again, and there is no random state to save.
"""

import hashlib
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Integers = TypeVar("Integers", np.ndarray, Tensor)

LEVELS = 1 << 16  # each element of a mask draws 16 bits


@dataclass(frozen=True)
class Noise:
    """The coordinates of a micro-batch's tokens."""

    seed: int
    step: int
    offset: int  # tokens before these in the step's whole batch
    keys: Tensor | None = None  # [tokens]: a hash of the seed, the step and each one's offset

    def of_shard(self, rank: int, ranks: int, tokens: int) -> "Noise":
        """Return the coordinates of `rank`'s shard, when these tokens are cut into equal ones, the last padded."""
        size = -(-tokens // ranks)
        start = rank * size
        keys = None
        if self.keys is not None:
            padded = F.pad(self.keys, (0, -tokens % ranks))
            keys = padded[start : start + size].clone()
        return Noise(self.seed, self.step, self.offset + start, keys)

    def of_run(self, run: slice) -> "Noise":
        """Return the coordinates of a run of these tokens."""
        return Noise(self.seed, self.step, self.offset + run.start, None if self.keys is None else self.keys[run])


class NoiseSite:
    """Where in the model a mask is drawn. Its key is a tensor, so that one compiled graph serves every layer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = torch.from_numpy(np.array(noise_key(name) % (1 << 32)))


def noise_key(*parts: object) -> int:
    """Return a 56-bit hash of the parts' text, which is the same in every process."""
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def chance(*parts: object) -> float:
    """Return a number from 0 to 1 that looks random, and depends on nothing but the parts."""
    return noise_key(*parts) / (1 << 56)


def threshold_and_scale(rate: float) -> tuple[int, float]:
    """Return dropout's threshold and scale for this rate.

    An element is kept if its bits reach the threshold, and is then multiplied by the scale.
    """
    threshold = min(round(rate * LEVELS), LEVELS - 1)
    return threshold, LEVELS / (LEVELS - threshold)


def token_keys(seed: int, step: int, offset: int, count: int) -> np.ndarray:
    """Return a hash of the seed, the step and the offset for each of `count` tokens, from `offset` on."""
    high, low = divmod(noise_key(seed, step), 1 << 28)
    return mix(mix(np.arange(offset, offset + count) + low) + high)


def hashed_mask(place_key: Tensor, token_keys: Tensor, features: int, threshold: int) -> Tensor:
    """Return which elements dropout keeps, [tokens, features], from a hash of each one's coordinates.

    A compiler fuses it into what uses it.
    """
    columns = mix(torch.arange(1, features + 1, device=token_keys.device))
    return mix(mix(token_keys + place_key)[:, None] ^ columns) % LEVELS >= threshold


def mask_generator(noise: Noise, place: NoiseSite, features: int) -> np.random.PCG64:
    """Return a generator that has jumped to the first token's place in its stream. A word serves four features."""
    words = -(-features // 4)
    return np.random.PCG64(noise_key(noise.seed, noise.step, place.name)).advance(noise.offset * words)


def skip_ahead_mask(noise: Noise, place: NoiseSite, tokens: int, features: int, threshold: int) -> Tensor:
    """Return which elements dropout keeps, [tokens, features], from the bits of `mask_generator`."""
    words = mask_generator(noise, place, features).random_raw((tokens, -(-features // 4)))
    return torch.from_numpy(words.view(np.uint16)[:, :features] >= threshold)


def mix(x: Integers) -> Integers:
    """Return a 32-bit hash of each integer. It works in int64, where no product overflows."""
    for _ in range(2):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    x = x & 0xFFFFFFFF
    return x ^ (x >> 16)
