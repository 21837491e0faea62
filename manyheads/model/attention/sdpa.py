"""Scaled dot-product attention over packed tokens, kept within sentences.

Queries, keys and values are [tokens, heads, size]. Keys and values may have fewer heads, each for a group of queries.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol, Self, cast

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import additive_mask, to_device
from manyheads.backends.capped import CappedAttention
from manyheads.backends.generic import Backend, Offsets
from manyheads.config.model import ModelConfig
from manyheads.errors import UserError
from manyheads.model.attention.padding import Rows, fill_rows, for_each_query
from manyheads.model.attention.sparse import Pattern, SparseAttention


class AttentionBackend(Protocol):
    """A way to compute attention for one batch, which knows which keys each query sees."""

    def distances(self) -> Tensor:
        """Return how far each key is ahead of each query. A bias is [heads, *this shape]."""

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        """Return each query's weighted mean of the values that it sees: [tokens, heads, size]."""


def state_of(sdpa: AttentionBackend) -> list[Tensor] | None:
    """Return the list in which a layer may keep tensors [hypotheses, ...] in decoding, or None outside decoding.

    They are reordered in each step, so that they follow their hypotheses.
    """
    return getattr(sdpa, "state", None)


@dataclass(frozen=True)
class PackedAttention:
    """Attention by a kernel that reads packed tokens as they are, such as variable-length flash attention."""

    backend: Backend
    offsets: Offsets
    head_sizes: tuple[int, int] | None  # d_k and d_v, if the kernel is known to take only those
    general: Callable[[], AttentionBackend]  # for what the kernel cannot do, which a user's attention may ask for

    def distances(self) -> Tensor:
        """Return how far each key is ahead of each query, as the general backend lays them out."""
        return self.general().distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        if dropout or bias is not None or self.head_sizes not in (None, (keys.shape[2], values.shape[2])):
            return self.general()(queries, keys, values, dropout, bias)
        return self.backend.attend(queries, *for_each_query(queries, keys, values), self.offsets)


class CheckedAttention:
    """The backend that a self-attention module is given, which checks the shapes and casts the types of its inputs.

    The kernels trust their inputs.
    """

    def __init__(self, sdpa: AttentionBackend, tokens: int, dtype: torch.dtype) -> None:
        self._sdpa = sdpa
        self._tokens = tokens
        self._dtype = dtype

    @property
    def state(self) -> list[Tensor] | None:
        """The layer's own tensors in decoding: see `state_of`."""
        return state_of(self._sdpa)

    def distances(self) -> Tensor:
        """Return how far each key is ahead of each query."""
        return self._sdpa.distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        q = queries.shape
        k = keys.shape
        v = values.shape
        is_packed = len(q) == len(k) == len(v) == 3 and q[0] == k[0] == v[0] == self._tokens
        if not (is_packed and q[2] == k[2] and k[1] == v[1] and q[1] % k[1] == 0):
            raise UserError(f"sdpa takes [{self._tokens} tokens, heads, size], and got {list(q)}, {list(k)}, {list(v)}")
        dtype = self._dtype
        return self._sdpa(
            queries.to(dtype), keys.to(dtype), values.to(dtype), dropout, bias if bias is None else bias.to(dtype)
        )


@dataclass(frozen=True)
class PaddedAttention:
    """Attention by `scaled_dot_product_attention`, which runs anywhere but needs the tokens padded into rectangles."""

    backend: Backend
    queries: Rows
    keys: Rows
    mask: Tensor | None  # [rows, 1, query width, key width]; none is needed if each row is one whole sentence
    causal: bool

    @classmethod
    def between(cls, backend: Backend, queries: Rows, keys: Rows, causal: bool, dtype: torch.dtype) -> Self:
        """Return the backend in which each query sees the keys of its own sentence, and if `causal` no later one."""
        if queries.are_whole_sentences and keys.are_whole_sentences:
            return cls(backend, queries, keys, None, causal)
        asking = queries.sentence_at[:, None, :, None]
        allowed = (asking == keys.sentence_at[:, None, None, :]) | (asking < 0)  # no softmax over nothing
        return cls(backend, queries, keys, additive_mask(allowed.tril() if causal else allowed, dtype), causal)

    def distances(self) -> Tensor:
        """Return how far each key is ahead of each query, [width, width].

        A sentence is unbroken in its row, so this serves every row.
        """
        places = torch.arange(self.keys.sentence_at.shape[1], device=self.keys.sentence_at.device)
        return places - places[:, None]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        keys, values = for_each_query(queries, keys, values)
        spread = (self.queries.spread(queries), self.keys.spread(keys), self.keys.spread(values))
        mask = self.mask
        if bias is not None:
            if mask is None:
                mask = torch.full_like(bias[:1], -torch.inf if self.causal else 0).triu(1)[None]
            mask = mask + bias
        return self.queries.pack(self.backend.attend_padded(*spread, mask, dropout, self.causal and mask is None))


ByWindow = dict[int | None, AttentionBackend]  # self-attention's backends, one for each window that layers have


@dataclass(frozen=True)
class AttentionBuilder:
    """The maker of each batch's attention backends, which chooses the fastest that suit the model and the device."""

    backend: Backend
    dtype: torch.dtype
    kernel_limit: int = 0  # the longest sentence that the backend's kernel for packed tokens takes
    patterns: tuple[Pattern | None, ...] = (None,)  # that the layers' self-attention has, each once
    head_sizes: tuple[int, int] | None = None

    @classmethod
    def best(cls, config: ModelConfig, backend: Backend, dtype: torch.dtype) -> Self:
        """Return the builder for this model, with the backend's kernel for packed tokens if that can serve it."""
        windows = dict.fromkeys(layer.window for layer in config.layers)
        patterns = tuple(Pattern.of(config, window) for window in windows)
        head_sizes = (config.key_size, config.value_size)
        if config.attention_cap:
            return cls(cast(Backend, CappedAttention(backend, config.attention_cap)), dtype, 0, patterns, head_sizes)
        return cls(backend, dtype, backend.longest_packed(config, dtype), patterns, head_sizes)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def longest_packed(self) -> int:
        """The longest sentence that the kernel for packed tokens takes now. A batch with a longer one is padded.

        The kernels may have been turned off since this was made.
        """
        return 0 if self.backend.routes.get("attention") == "padded" else self.kernel_limit

    def needs_tiles(self, longest: int) -> bool:
        """Return whether any layer attends by sparse tiles, for sentences up to this length."""
        return any(self._needs_tiles(pattern, longest) for pattern in self.patterns if pattern)

    def _needs_tiles(self, pattern: Pattern, longest: int) -> bool:
        """Return whether this pattern needs sparse tiles, for sentences up to this length.

        A kernel for packed tokens has a window of its own, but no global tokens or random blocks.
        """
        return not (longest <= self.longest_packed and pattern.is_only_a_window)

    def by_window(self, between: "Between", side: int, causal: bool) -> ByWindow:
        """Return the backends for one side's self-attention."""
        return {pattern.window if pattern else None: between(side, side, causal, pattern) for pattern in self.patterns}

    def plan(self, lengths: np.ndarray) -> "Between":
        """Return a function that makes the backends for sentences of these lengths, [sentences, sides]."""
        longest = lengths.max(axis=0).tolist()

        @cache
        def cu_seqlens() -> list[Tensor]:
            return [to_device(np.cumsum([0, *side], dtype=np.int32), self.device) for side in lengths.T]

        @cache
        def rows() -> dict[int, Rows]:
            row, columns = fill_rows(lengths)
            return {n: Rows.of(side, row, columns[:, n], self.device) for n, side in enumerate(lengths.T) if side.any()}

        @cache
        def general(query: int, key: int, causal: bool, pattern: Pattern | None) -> AttentionBackend:
            if pattern and longest[key] > pattern.window + 1:
                return SparseAttention.of(pattern, lengths[:, key], causal, self.backend, self.dtype)
            return PaddedAttention.between(self.backend, rows()[query], rows()[key], causal, self.dtype)

        def between(query: int, key: int, causal: bool, pattern: Pattern | None = None) -> AttentionBackend:
            any_kernel = partial(general, query, key, causal, pattern)
            is_tiled = pattern and self._needs_tiles(pattern, longest[key]) and longest[key] > pattern.window + 1
            if is_tiled or max(longest[query], longest[key]) > self.longest_packed:
                return any_kernel()
            starts = cu_seqlens()
            offsets = Offsets(starts[query], starts[key], longest[query], longest[key], reach_of(pattern, causal))
            return PackedAttention(self.backend, offsets, self.head_sizes, any_kernel)

        return between


class Between(Protocol):
    """A function that makes the backend with which one side's queries attend to one side's keys.

    Sides are numbered from 0.
    """

    def __call__(self, query: int, key: int, causal: bool, pattern: Pattern | None = None) -> AttentionBackend: ...


def reach_of(pattern: Pattern | None, causal: bool) -> tuple[int, int]:
    """Return how far back and ahead a query sees, as `Offsets` has it."""
    reach = pattern.window if pattern else -1
    return reach, 0 if causal else reach
