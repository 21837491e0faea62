"""Scaled dot-product attention over packed tokens, kept within sentences.

Queries, keys and values are [tokens, heads, size].
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.config.schema import ModelConfig
from manyheads.data.examples import positions
from manyheads.model.costs import flash_obstacle
from manyheads.model.devices import additive_mask, to_device
from manyheads.model.sparse import Pattern, SparseSpans

log = logging.getLogger(__name__)


class Spans(Protocol):
    """Which keys each query sees."""

    def ahead(self) -> Tensor:
        """How far each key is ahead of each query. A bias for `attend` is [heads, *this shape]."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float, bias: Tensor | None) -> Tensor: ...


@dataclass(frozen=True)
class FlashSpans:
    """For variable-length flash attention, which reads packed tokens as they are."""

    query_bounds: Tensor  # int32 [sentences + 1]
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    reach: tuple[int, int]  # back and ahead; -1 is all the way

    def ahead(self) -> Tensor:
        raise NotImplementedError("flash attention takes no bias")

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float, bias: Tensor | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        extent = (self.query_bounds, self.key_bounds, self.longest_query, self.longest_key)
        output: Any = varlen_attn(queries, keys, values, *extent, window_size=self.reach)
        return output


@dataclass(frozen=True)
class Rows:
    """Packed tokens laid out in rows of one width. A row may hold several sentences."""

    token_at: Tensor  # [rows * width]; token 0 stands in for padding
    slot_of: Tensor  # [tokens]
    sentence_at: Tensor  # [rows, width]; -1 for padding
    are_whole_sentences: bool  # one in each row, with no padding

    @classmethod
    def of(cls, lengths: np.ndarray, row: np.ndarray, column: np.ndarray, device: torch.device) -> Self:
        """Sentence i starts at `column[i]` of `row[i]`."""
        shape = (row.max() + 1, _aligned((column + lengths).max()))
        slot_of = np.repeat(row * shape[1] + column, lengths) + positions(lengths)
        token_at, sentence_at = np.zeros(shape, np.int64), np.full(shape, -1)
        token_at.flat[slot_of] = np.arange(len(slot_of))
        sentence_at.flat[slot_of] = np.repeat(np.arange(len(lengths)), lengths)
        token_ids, slots, sentences = (to_device(array, device) for array in (token_at.ravel(), slot_of, sentence_at))
        return cls(token_ids, slots, sentences, bool((lengths == shape[1]).all()))

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, heads, size] -> [rows, heads, width, size]"""
        return _Spread.apply(x, self).unflatten(0, self.sentence_at.shape).transpose(1, 2)

    def pack(self, x: Tensor) -> Tensor:
        """[rows, heads, width, size] -> [tokens, heads, size]"""
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.slot_of)


class _Spread(torch.autograd.Function):
    """Padding gets no gradient, so the backward pass is a gather too, and not a slow scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return x.index_select(0, rows.token_at)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, ctx.rows.slot_of), None


@dataclass(frozen=True)
class PaddedSpans:
    """For `scaled_dot_product_attention`, which runs anywhere but needs rectangles."""

    queries: Rows
    keys: Rows
    mask: Tensor | None  # [rows, 1, query width, key width]; none is needed if each row is one whole sentence
    causal: bool

    @classmethod
    def between(cls, queries: Rows, keys: Rows, causal: bool, dtype: torch.dtype) -> Self:
        if queries.are_whole_sentences and keys.are_whole_sentences:
            return cls(queries, keys, None, causal)
        asking = queries.sentence_at[:, None, :, None]
        allowed = (asking == keys.sentence_at[:, None, None, :]) | (asking < 0)  # no softmax over nothing
        return cls(queries, keys, additive_mask(allowed.tril() if causal else allowed, dtype), causal)

    def ahead(self) -> Tensor:
        """A sentence is unbroken in its row, so this serves every row."""
        places = torch.arange(self.keys.sentence_at.shape[1], device=self.keys.sentence_at.device)
        return places - places[:, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float, bias: Tensor | None) -> Tensor:
        spread = (self.queries.spread(queries), self.keys.spread(keys), self.keys.spread(values))
        mask = self.mask
        if bias is not None:
            hidden = torch.full_like(bias[:1], -torch.inf if self.causal else 0).triu(1)[None] if mask is None else mask
            mask = hidden + bias
        return self.queries.pack(F.scaled_dot_product_attention(*spread, mask, dropout, self.causal and mask is None))


@dataclass(frozen=True)
class SpanBuilder:
    device: torch.device
    dtype: torch.dtype
    flash: bool = False
    pattern: Pattern | None = None  # of self-attention

    @classmethod
    def best(cls, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Self:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change at every call
        if reason := device.type == "cuda" and _why_not_flash(config, device, dtype):
            log.info("Using padded attention, not flash attention: %s", reason)
        return cls(device, dtype, device.type == "cuda" and not reason, Pattern.of(config))

    @property
    def may_be_sparse(self) -> bool:
        """Flash attention has a window of its own."""
        return self.pattern is not None and not (self.flash and self.pattern.is_only_a_window)

    def plan(self, lengths: np.ndarray) -> Callable[[int, int, bool], Spans]:
        """For lengths [sentences, sides], a function from (query side, key side, causal) to spans."""
        longest = lengths.max(axis=0).tolist()

        @cache
        def bounds() -> list[Tensor]:
            return [to_device(np.cumsum([0, *side], dtype=np.int32), self.device) for side in lengths.T]

        @cache
        def rows() -> dict[int, Rows]:
            row, columns = _fill_rows(lengths)
            return {n: Rows.of(side, row, columns[:, n], self.device) for n, side in enumerate(lengths.T) if side.any()}

        def between(query: int, key: int, causal: bool) -> Spans:
            pattern = self.pattern if query == key else None
            if pattern and self.may_be_sparse and longest[key] > pattern.window + 1:
                return SparseSpans.of(pattern, lengths[:, key], causal, self.device, self.dtype)
            if not self.flash:
                return PaddedSpans.between(rows()[query], rows()[key], causal, self.dtype)
            reach = pattern.window if pattern else -1
            extent = (bounds()[query], bounds()[key], longest[query], longest[key])
            return FlashSpans(*extent, (reach, 0 if causal else reach))

        return between


def _aligned(width: Any) -> Any:
    """The attention kernels are a third faster on multiples of 8."""
    return -(-width // 8) * 8


def _fill_rows(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """First fit, longest first, in rows as wide as the longest sentence. A pair's sides share a row number."""
    room = np.tile(_aligned(lengths.max(axis=0)), (len(lengths), 1))
    width = room[0].copy()
    row, columns = np.zeros(len(lengths), np.int64), np.zeros_like(lengths)
    for sentence in np.argsort(-lengths.sum(axis=1), kind="stable"):
        row[sentence] = chosen = (room >= lengths[sentence]).all(axis=1).argmax()
        columns[sentence] = width - room[chosen]
        room[chosen] -= lengths[sentence]
    return row, columns


def _why_not_flash(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere or later GPU"
    if dtype == torch.float32:
        return "it needs bf16 or fp16"
    return flash_obstacle(config)
