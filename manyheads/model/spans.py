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
from manyheads.model.costs import flash_obstacle
from manyheads.model.devices import additive_mask, to_device
from manyheads.model.rows import SHORT_ROW, Rows, attend_in_short_rows, fill_rows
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
        mask = self.mask
        if mask is not None and bias is None and not dropout and _suits_short_rows(mask):
            return attend_in_short_rows(queries, keys, values, (self.queries, self.keys), mask)
        spread = (self.queries.spread(queries), self.keys.spread(keys), self.keys.spread(values))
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
            row, columns = fill_rows(lengths)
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


def _suits_short_rows(mask: Tensor) -> bool:
    """In 16 bits the kernel is the more exact, since its scores are fp32."""
    is_eager_cpu = type(mask) is Tensor and mask.is_cpu and not torch.compiler.is_compiling()
    return is_eager_cpu and mask.element_size() >= 4 and max(mask.shape[2:]) <= SHORT_ROW


def _why_not_flash(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere or later GPU"
    if dtype == torch.float32:
        return "it needs bf16 or fp16"
    return flash_obstacle(config)
