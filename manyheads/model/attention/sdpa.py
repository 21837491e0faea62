"""Scaled dot-product attention over packed tokens, kept within sentences.

Queries, keys and values are [tokens, heads, size].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import additive_mask, to_device
from manyheads.backends.generic import Backend, Offsets
from manyheads.config.schema import ModelConfig
from manyheads.model.attention.padding import Rows, fill_rows
from manyheads.model.attention.sparse import Pattern, SparseAttention


class AttentionBackend(Protocol):
    """A way to compute it, which knows which keys each query sees."""

    def distances(self) -> Tensor:
        """How far each key is ahead of each query. A bias is [heads, *this shape]."""

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class PackedAttention:
    """For a backend's kernel that reads packed tokens as they are, such as variable-length flash attention."""

    backend: Backend
    offsets: Offsets

    def distances(self) -> Tensor:
        raise NotImplementedError("attention over packed tokens takes no bias")

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        return self.backend.attend(queries, keys, values, self.offsets)


@dataclass(frozen=True)
class PaddedAttention:
    """For `scaled_dot_product_attention`, which runs anywhere but needs rectangles."""

    backend: Backend
    queries: Rows
    keys: Rows
    mask: Tensor | None  # [rows, 1, query width, key width]; none is needed if each row is one whole sentence
    causal: bool

    @classmethod
    def between(cls, backend: Backend, queries: Rows, keys: Rows, causal: bool, dtype: torch.dtype) -> Self:
        if queries.are_whole_sentences and keys.are_whole_sentences:
            return cls(backend, queries, keys, None, causal)
        asking = queries.sentence_at[:, None, :, None]
        allowed = (asking == keys.sentence_at[:, None, None, :]) | (asking < 0)  # no softmax over nothing
        return cls(backend, queries, keys, additive_mask(allowed.tril() if causal else allowed, dtype), causal)

    def distances(self) -> Tensor:
        """A sentence is unbroken in its row, so this serves every row."""
        places = torch.arange(self.keys.sentence_at.shape[1], device=self.keys.sentence_at.device)
        return places - places[:, None]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        mask, spread = self.mask, (self.queries.spread(queries), self.keys.spread(keys), self.keys.spread(values))
        if bias is not None:
            hidden = torch.full_like(bias[:1], -torch.inf if self.causal else 0).triu(1)[None] if mask is None else mask
            mask = hidden + bias
        return self.queries.pack(self.backend.attend_padded(*spread, mask, dropout, self.causal and mask is None))


@dataclass(frozen=True)
class AttentionBuilder:
    backend: Backend
    dtype: torch.dtype
    longest_packed: int = 0  # a batch with a longer sentence is padded
    pattern: Pattern | None = None  # of self-attention

    @classmethod
    def best(cls, config: ModelConfig, backend: Backend, dtype: torch.dtype) -> Self:
        return cls(backend, dtype, backend.longest_packed(config, dtype), Pattern.of(config))

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def needs_tiles(self, longest: int) -> bool:
        """A kernel for packed tokens has a window of its own."""
        return self.pattern is not None and not (longest <= self.longest_packed and self.pattern.is_only_a_window)

    def plan(self, lengths: np.ndarray) -> Callable[[int, int, bool], AttentionBackend]:
        """For lengths [sentences, sides], a function from (query side, key side, causal) to the backend for it."""
        longest = lengths.max(axis=0).tolist()

        @cache
        def cu_seqlens() -> list[Tensor]:
            return [to_device(np.cumsum([0, *side], dtype=np.int32), self.device) for side in lengths.T]

        @cache
        def rows() -> dict[int, Rows]:
            row, columns = fill_rows(lengths)
            return {n: Rows.of(side, row, columns[:, n], self.device) for n, side in enumerate(lengths.T) if side.any()}

        def between(query: int, key: int, causal: bool) -> AttentionBackend:
            pattern = self.pattern if query == key else None
            if pattern and self.needs_tiles(longest[key]) and longest[key] > pattern.window + 1:
                return SparseAttention.of(pattern, lengths[:, key], causal, self.backend, self.dtype)
            if max(longest[query], longest[key]) > self.longest_packed:
                return PaddedAttention.between(self.backend, rows()[query], rows()[key], causal, self.dtype)
            reach = pattern.window if pattern else -1
            extent = (cu_seqlens()[query], cu_seqlens()[key], longest[query], longest[key])
            return PackedAttention(self.backend, Offsets(*extent, (reach, 0 if causal else reach)))

        return between
