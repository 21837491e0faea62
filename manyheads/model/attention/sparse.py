"""Self-attention whose cost is linear in length: Longformer's window and global tokens, and BigBird's random blocks.

Queries are taken a block at a time, beside a copy of just the keys that they may see.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import additive_mask, to_device
from manyheads.backends.generic import Backend
from manyheads.backends.noise import mix
from manyheads.config.model import ModelConfig
from manyheads.model.attention.padding import aligned, for_each_query


class Pattern(NamedTuple):
    """Which places of a sentence see which. It depends on nothing else, so it is the same on any layout."""

    window: int
    global_tokens: int
    random_blocks: int
    block_size: int

    @classmethod
    def of(cls, config: ModelConfig, window: int | None) -> Self | None:
        """Return the pattern of a layer with this window. One without a window sees everything, and has none."""
        if window is None:
            return None
        return cls(window, config.global_tokens, config.random_blocks, config.block_size)

    @property
    def is_only_a_window(self) -> bool:
        return not (self.global_tokens or self.random_blocks)

    def allows(self, queries: np.ndarray, keys: np.ndarray, length: int | None) -> np.ndarray:
        """For places that broadcast together. With no `length` it is causal, and does not depend on what follows."""
        allowed = (abs(queries - keys) <= self.window) | (keys < self.global_tokens) | (queries < self.global_tokens)
        for blocks in self._drawn(queries // self.block_size, length):
            allowed |= keys // self.block_size == blocks
        return allowed & (keys <= queries) if length is None else allowed

    def groups(self, length: int, causal: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs of a sentence's queries, each with the keys that any of them may see."""
        first = min(self.global_tokens, length)
        if first:
            yield np.arange(first), np.arange(first if causal else length)
        for block in range(first // self.block_size, -(-length // self.block_size)):
            start, stop = max(block * self.block_size, first), min((block + 1) * self.block_size, length)
            if start < stop:
                drawn = self._drawn(np.array([block]), None if causal else length)
                keys = [np.arange(first), np.arange(max(start - self.window, 0), stop + self.window)]
                keys += [other * self.block_size + np.arange(self.block_size) for other in drawn]
                seen = np.unique(np.concatenate(keys))
                yield np.arange(start, stop), seen[seen < (stop if causal else length)]

    def _drawn(self, blocks: np.ndarray, length: int | None) -> Iterator[np.ndarray]:
        """The random blocks that each of these blocks sees: any in the sentence, or if causal any before it."""
        choices = np.maximum(blocks, 1) if length is None else -(-length // self.block_size)
        return (mix(mix(blocks + 1) + draw) % choices for draw in range(self.random_blocks))


def keys_seen(config: ModelConfig, window: int | None, length: float, causal: bool) -> float:
    """Return about how many keys each query of self-attention is multiplied with."""
    if window is None:
        return length
    near = window * (1 if causal else 2) + config.block_size * (1 + config.random_blocks)
    return min(near + 2 * config.global_tokens, length)


class _Tiles(NamedTuple):
    """Groups of queries and keys that are padded to one size."""

    query_at: Tensor  # [groups, queries]: packed tokens
    key_at: Tensor  # [groups, keys]
    mask: Tensor  # [groups, 1, queries, keys]


@dataclass(frozen=True)
class SparseAttention:
    backend: Backend
    tiles: list[_Tiles]
    slot_of: Tensor  # [tokens]: each one's place among the queries of all the tiles

    @classmethod
    def of(cls, pattern: Pattern, lengths: np.ndarray, causal: bool, backend: Backend, dtype: torch.dtype) -> Self:
        device = backend.device
        by_size = defaultdict(list)  # within a factor of two, so that a long sentence never pads a short one
        for start, length in zip((np.cumsum(lengths) - lengths).tolist(), lengths.tolist(), strict=True):
            for queries, keys in pattern.groups(length, causal):
                allowed = pattern.allows(queries[:, None], keys, None if causal else length)
                size = ((len(queries) - 1).bit_length(), (len(keys) - 1).bit_length())
                by_size[size].append((start + queries, start + keys, allowed))
        tiles, slot_of, slots = [], np.zeros(lengths.sum(), np.int64), 0
        for groups in by_size.values():
            height, width = aligned(np.max([allowed.shape for *_, allowed in groups], axis=0))
            query_at, key_at = (np.zeros((len(groups), size), np.int64) for size in (height, width))
            mask = np.zeros((len(groups), 1, height, width), bool)
            for number, (queries, keys, allowed) in enumerate(groups):
                query_at[number, : len(queries)], key_at[number, : len(keys)] = queries, keys
                mask[number, 0, : len(queries), : len(keys)] = allowed
                mask[number, 0, len(queries) :] = True  # no softmax over nothing
                slot_of[queries] = slots + number * height + np.arange(len(queries))
            slots += query_at.size
            places = (to_device(array, device) for array in (query_at, key_at))
            tiles.append(_Tiles(next(places), next(places), additive_mask(to_device(mask, device), dtype)))
        return cls(backend, tiles, to_device(slot_of, device))

    def distances(self) -> Tensor:
        return torch.cat([(tiles.key_at[:, None] - tiles.query_at[..., None]).flatten() for tiles in self.tiles])

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        def gathered(x: Tensor, at: Tensor) -> Tensor:
            return x.index_select(0, at.flatten()).unflatten(0, at.shape).transpose(1, 2)

        keys, values = for_each_query(queries, keys, values)
        masks = [tiles.mask for tiles in self.tiles]
        if bias is not None:
            parts = zip(masks, bias.split([mask.numel() for mask in masks], dim=1), strict=True)
            masks = [mask + part.unflatten(1, mask[:, 0].shape).transpose(0, 1) for mask, part in parts]
        outputs = [
            self.backend.attend_padded(
                gathered(queries, query_at), gathered(keys, key_at), gathered(values, key_at), mask, dropout
            )
            for (query_at, key_at, _), mask in zip(self.tiles, masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs]).index_select(0, self.slot_of)
