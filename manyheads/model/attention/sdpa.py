"""Scaled dot-product attention over packed tokens, kept within sentences.

Queries, keys and values are [tokens, heads, size]. Keys and values may have fewer heads, each for a group of queries.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import additive_mask, to_device
from manyheads.backends.generic import Backend, Offsets
from manyheads.config.schema import ModelConfig
from manyheads.errors import UserError
from manyheads.model.attention.padding import Rows, fill_rows, for_each_query
from manyheads.model.attention.sparse import Pattern, SparseAttention


class AttentionBackend(Protocol):
    """A way to compute it, which knows which keys each query sees."""

    def distances(self) -> Tensor:
        """How far each key is ahead of each query. A bias is [heads, *this shape]."""

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor: ...


def state_of(sdpa: AttentionBackend) -> Any:
    """In decoding, a list for a layer's own tensors [hypotheses, ...], which follow their hypotheses. Else none."""
    return getattr(sdpa, "state", None)


@dataclass(frozen=True)
class PackedAttention:
    """For a backend's kernel that reads packed tokens as they are, such as variable-length flash attention."""

    backend: Backend
    offsets: Offsets
    head_sizes: tuple[int, int] | None  # d_k and d_v, if the kernel is known to take only those
    general: Callable[[], AttentionBackend]  # for what the kernel cannot do, which a user's attention may ask for

    def distances(self) -> Tensor:
        return self.general().distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        if dropout or bias is not None or self.head_sizes not in (None, (keys.shape[2], values.shape[2])):
            return self.general()(queries, keys, values, dropout, bias)
        return self.backend.attend(queries, *for_each_query(queries, keys, values), self.offsets)


class CheckedAttention:
    """What a self-attention module is given. The kernels trust their inputs, so this checks them."""

    def __init__(self, sdpa: AttentionBackend, tokens: int, dtype: torch.dtype) -> None:
        self._sdpa, self._tokens, self._dtype = sdpa, tokens, dtype

    @property
    def state(self) -> list[Tensor] | None:
        return state_of(self._sdpa)

    def distances(self) -> Tensor:
        return self._sdpa.distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        q, k, v = queries.shape, keys.shape, values.shape
        is_packed = len(q) == len(k) == len(v) == 3 and q[0] == k[0] == v[0] == self._tokens
        if not (is_packed and q[2] == k[2] and k[1] == v[1] and q[1] % k[1] == 0):
            raise UserError(f"sdpa takes [{self._tokens} tokens, heads, size], and got {list(q)}, {list(k)}, {list(v)}")
        dtype = self._dtype
        return self._sdpa(
            queries.to(dtype), keys.to(dtype), values.to(dtype), dropout, bias if bias is None else bias.to(dtype)
        )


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
        keys, values = for_each_query(queries, keys, values)
        mask, spread = self.mask, (self.queries.spread(queries), self.keys.spread(keys), self.keys.spread(values))
        if bias is not None:
            hidden = torch.full_like(bias[:1], -torch.inf if self.causal else 0).triu(1)[None] if mask is None else mask
            mask = hidden + bias
        return self.queries.pack(self.backend.attend_padded(*spread, mask, dropout, self.causal and mask is None))


@dataclass(frozen=True)
class AttentionBuilder:
    backend: Backend
    dtype: torch.dtype
    kernel_limit: int = 0  # the longest sentence that the backend's kernel for packed tokens takes
    pattern: Pattern | None = None  # of self-attention
    head_sizes: tuple[int, int] | None = None

    @classmethod
    def best(cls, config: ModelConfig, backend: Backend, dtype: torch.dtype) -> Self:
        return cls(
            backend,
            dtype,
            backend.longest_packed(config, dtype),
            Pattern.of(config),
            (config.key_size, config.value_size),
        )

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def longest_packed(self) -> int:
        """A batch with a longer sentence is padded. The kernels may have been turned off since this was made."""
        return 0 if self.backend.routes.get("attention") == "padded" else self.kernel_limit

    def needs_tiles(self, longest: int) -> bool:
        """A kernel for packed tokens has a window of its own."""
        return self.pattern is not None and not (longest <= self.longest_packed and self.pattern.is_only_a_window)

    def window(self, is_self_attention: bool, causal: bool) -> tuple[int, int]:
        """Return how far back and ahead a query sees, as `Offsets` has it."""
        reach = self.pattern.window if self.pattern and is_self_attention else -1
        return reach, 0 if causal else reach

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

        @cache
        def general(query: int, key: int, causal: bool) -> AttentionBackend:
            if self.pattern and query == key and longest[key] > self.pattern.window + 1:
                return SparseAttention.of(self.pattern, lengths[:, key], causal, self.backend, self.dtype)
            return PaddedAttention.between(self.backend, rows()[query], rows()[key], causal, self.dtype)

        def between(query: int, key: int, causal: bool) -> AttentionBackend:
            pattern = self.pattern if query == key else None
            is_tiled = pattern and self.needs_tiles(longest[key]) and longest[key] > pattern.window + 1
            if is_tiled or max(longest[query], longest[key]) > self.longest_packed:
                return general(query, key, causal)
            extent = (cu_seqlens()[query], cu_seqlens()[key], longest[query], longest[key])
            offsets = Offsets(*extent, self.window(query == key, causal))
            return PackedAttention(self.backend, offsets, self.head_sizes, partial(general, query, key, causal))

        return between
