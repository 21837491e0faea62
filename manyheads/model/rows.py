"""Packed tokens laid out in rows, for kernels that need rectangles; and attention over short rows on a CPU."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from manyheads.data.examples import positions
from manyheads.model.devices import to_device

SHORT_ROW = 64  # up to here the attention weights take no more memory than the kernel's saved output


class _ByHead(NamedTuple):
    """`Rows` for [tokens * heads, size], laid out as [rows * heads * width, size]."""

    token_at: Tensor
    slot_of: Tensor
    padding: Tensor


@dataclass(frozen=True)
class Rows:
    """Packed tokens laid out in rows of one width. A row may hold several sentences."""

    token_at: Tensor  # [rows * width]; token 0 stands in for padding
    slot_of: Tensor  # [tokens]
    sentence_at: Tensor  # [rows, width]; -1 for padding
    are_whole_sentences: bool  # one in each row, with no padding
    _by_head: dict[int, _ByHead] = field(default_factory=dict)

    @classmethod
    def of(cls, lengths: np.ndarray, row: np.ndarray, column: np.ndarray, device: torch.device) -> Self:
        """Sentence i starts at `column[i]` of `row[i]`."""
        shape = (row.max() + 1, aligned((column + lengths).max()))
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

    def spread_heads(self, x: Tensor) -> Tensor:
        """[tokens, heads, size] -> contiguous [rows * heads, width, size], with no gradient"""
        laid_out = x.flatten(0, 1).index_select(0, self.by_head(x.shape[1]).token_at)
        return laid_out.view(-1, self.sentence_at.shape[1], x.shape[2])

    def pack_heads(self, x: Tensor, heads: int) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.by_head(heads).slot_of).view(-1, heads, x.shape[2])

    def by_head(self, heads: int) -> _ByHead:
        if heads not in self._by_head:
            head, width = torch.arange(heads), self.sentence_at.shape[1]
            token_at = self.token_at.view(-1, 1, width) * heads + head[:, None]
            slot_of = (self.slot_of[:, None] // width * heads + head) * width + self.slot_of[:, None] % width
            padding = (self.sentence_at[:, None] < 0).expand_as(token_at).flatten().nonzero()
            self._by_head[heads] = _ByHead(token_at.flatten(), slot_of.flatten(), padding.flatten())
        return self._by_head[heads]


class _Spread(torch.autograd.Function):
    """Padding gets no gradient, so the backward pass is a gather too, and not a slow scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return x.index_select(0, rows.token_at)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, ctx.rows.slot_of), None


def attend_in_short_rows(
    queries: Tensor, keys: Tensor, values: Tensor, rows: tuple[Rows, Rows], mask: Tensor
) -> Tensor:
    """By batched products, which take a third less time here than torch's kernel for the CPU."""
    return _ShortAttention.apply(queries, keys, values, *rows, mask)


class _ShortAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, asking: Rows, seen: Rows, mask: Tensor) -> Any:
        heads, scale = queries.shape[1], queries.shape[2] ** -0.5
        q, k, v = asking.spread_heads(queries), seen.spread_heads(keys), seen.spread_heads(values)
        scores = (q @ k.mT).unflatten(0, (-1, heads))
        weights = torch.add(mask, scores, alpha=scale, out=scores).softmax(-1).flatten(0, 1)
        ctx.save_for_backward(q, k, v, weights)
        ctx.rows, ctx.scale = (asking, seen), scale
        return asking.pack_heads(weights @ v, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, weights), (asking, seen), heads = ctx.saved_tensors, ctx.rows, grad.shape[1]
        grad = asking.spread_heads(grad)
        grad.flatten(0, 1).index_fill_(0, asking.by_head(heads).padding, 0)
        grad_scores = torch._softmax_backward_data(grad @ v.mT, weights, -1, weights.dtype).mul_(ctx.scale)
        grad_keys, grad_values = seen.pack_heads(grad_scores.mT @ q, heads), seen.pack_heads(weights.mT @ grad, heads)
        return asking.pack_heads(grad_scores @ k, heads), grad_keys, grad_values, None, None, None


def aligned(width: Any) -> Any:
    """The attention kernels are a third faster on multiples of 8."""
    return -(-width // 8) * 8


def fill_rows(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """First fit, longest first, in rows as wide as the longest sentence. A pair's sides share a row number."""
    room = np.tile(aligned(lengths.max(axis=0)), (len(lengths), 1))
    width = room[0].copy()
    row, columns = np.zeros(len(lengths), np.int64), np.zeros_like(lengths)
    for sentence in np.argsort(-lengths.sum(axis=1), kind="stable"):
        row[sentence] = chosen = (room >= lengths[sentence]).all(axis=1).argmax()
        columns[sentence] = width - room[chosen]
        room[chosen] -= lengths[sentence]
    return row, columns
