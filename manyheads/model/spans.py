"""Scaled dot-product attention over packed tokens, kept within sentences.

Queries, keys and values are [tokens, heads, size].
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.config.schema import ModelConfig
from manyheads.data.examples import positions
from manyheads.model.costs import flash_obstacle

log = logging.getLogger(__name__)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(frozen=True)
class FlashSpans:
    """For variable-length flash attention, which reads packed tokens as they are."""

    query_bounds: Tensor  # int32 [sentences + 1]
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    causal: bool

    @property
    def width(self) -> int:
        return self.longest_key

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float, bias: Tensor | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        extent = (self.query_bounds, self.key_bounds, self.longest_query, self.longest_key)
        output: Any = varlen_attn(queries, keys, values, *extent, window_size=(-1, 0) if self.causal else (-1, -1))
        return output


@dataclass(frozen=True)
class Rows:
    """Packed tokens laid out in rows of one width. A row may hold several sentences."""

    token_at: Tensor  # [rows * width]; token 0 stands in for padding
    slot_of: Tensor  # [tokens]
    sentence_at: Tensor  # [rows, width]; -1 for padding

    @classmethod
    def of(cls, lengths: np.ndarray, row: np.ndarray, column: np.ndarray, device: torch.device) -> Self:
        """Sentence i starts at `column[i]` of `row[i]`."""
        shape = (row.max() + 1, _aligned((column + lengths).max()))
        slot_of = np.repeat(row * shape[1] + column, lengths) + positions(lengths)
        token_at, sentence_at = np.zeros(shape, np.int64), np.full(shape, -1)
        token_at.flat[slot_of] = np.arange(len(slot_of))
        sentence_at.flat[slot_of] = np.repeat(np.arange(len(lengths)), lengths)
        return cls(*(to_device(array, device) for array in (token_at.ravel(), slot_of, sentence_at)))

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
    mask: Tensor  # [rows, 1, query width, key width]: 0 or -inf

    @classmethod
    def between(cls, queries: Rows, keys: Rows, causal: bool, dtype: torch.dtype) -> Self:
        asking = queries.sentence_at[:, None, :, None]
        allowed = (asking == keys.sentence_at[:, None, None, :]) | (asking < 0)  # no softmax over nothing
        allowed = allowed.tril() if causal else allowed
        return cls(queries, keys, torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf))

    @property
    def width(self) -> int:
        return self.mask.shape[-1]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float, bias: Tensor | None) -> Tensor:
        """A sentence is unbroken in its row, so a bias by distance serves every row."""
        spread = (self.queries.spread(queries), self.keys.spread(keys), self.keys.spread(values))
        mask = self.mask if bias is None else self.mask + bias
        return self.queries.pack(F.scaled_dot_product_attention(*spread, mask, dropout))


Spans = FlashSpans | PaddedSpans


@dataclass(frozen=True)
class SpanBuilder:
    device: torch.device
    dtype: torch.dtype
    flash: bool = False

    @classmethod
    def best(cls, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Self:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change at every call
        if device.type == "cuda" and (reason := _why_not_flash(config, device, dtype)):
            log.info("Using padded attention, not flash attention: %s", reason)
            return cls(device, dtype)
        return cls(device, dtype, flash=device.type == "cuda")

    def plan(self, lengths: np.ndarray) -> Callable[[int, int, bool], Spans]:
        """For lengths [sentences, sides], a function from (query side, key side, causal) to spans."""
        if self.flash:
            bounds = [to_device(np.cumsum([0, *side], dtype=np.int32), self.device) for side in lengths.T]
            longest = lengths.max(axis=0).tolist()
            return lambda query, key, causal: FlashSpans(
                bounds[query], bounds[key], longest[query], longest[key], causal
            )
        row, columns = _fill_rows(lengths)
        rows = [Rows.of(side, row, column, self.device) for side, column in zip(lengths.T, columns.T, strict=True)]
        return lambda query, key, causal: PaddedSpans.between(rows[query], rows[key], causal, self.dtype)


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
