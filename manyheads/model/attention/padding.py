"""Packed tokens laid out in rows, for kernels that need rectangles."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.data.examples import positions

_Width = TypeVar("_Width", int, np.ndarray)


@dataclass(frozen=True)
class Rows:
    """Packed tokens laid out in rows of one width. A row may hold several sentences."""

    token_at: Tensor  # [rows * width]; token 0 stands in for padding
    slot_of: Tensor  # [tokens]
    sentence_at: Tensor  # [rows, width]; -1 for padding
    are_whole_sentences: bool  # one in each row, with no padding

    @classmethod
    def of(cls, lengths: np.ndarray, row: np.ndarray, column: np.ndarray, device: torch.device) -> Self:
        """Return the layout in which sentence i, of `lengths[i]` tokens, starts at `column[i]` of `row[i]`."""
        shape = (row.max() + 1, aligned((column + lengths).max()))
        slot_of = np.repeat(row * shape[1] + column, lengths) + positions(lengths)
        token_at = np.zeros(shape, np.int64)
        sentence_at = np.full(shape, -1)
        token_at.flat[slot_of] = np.arange(len(slot_of))
        sentence_at.flat[slot_of] = np.repeat(np.arange(len(lengths)), lengths)
        token_ids, slots, sentences = (to_device(array, device) for array in (token_at.ravel(), slot_of, sentence_at))
        return cls(token_ids, slots, sentences, bool((lengths == shape[1]).all()))

    def spread(self, x: Tensor) -> Tensor:
        """Lay packed tokens out in the rows: [tokens, heads, size] -> [rows, heads, width, size]."""
        return _Spread.apply(x, self).unflatten(0, self.sentence_at.shape).transpose(1, 2)

    def pack(self, x: Tensor) -> Tensor:
        """Take the tokens out of the rows, without the padding: [rows, heads, width, size] -> [tokens, heads, size]."""
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.slot_of)


class _Spread(torch.autograd.Function):
    """The gather that puts packed tokens in their slots.

    Padding gets no gradient, so the backward pass is a gather too, and not a slow scatter.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return x.index_select(0, rows.token_at)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, ctx.rows.slot_of), None


def aligned(width: _Width) -> _Width:
    """Round a width, or an array of them, up to a multiple of 8, on which the attention kernels are a third faster."""
    return -(-width // 8) * 8


def fill_rows(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit sentences of these lengths [sentences, sides] into rows, and return their rows and their first columns.

    Those are [sentences] and [sentences, sides], since a pair's sides share a row number. It is first fit, longest
    first, in rows as wide as the longest sentence.
    """
    room = np.tile(aligned(lengths.max(axis=0)), (len(lengths), 1))
    width = room[0].copy()
    row = np.zeros(len(lengths), np.int64)
    columns = np.zeros_like(lengths)
    for sentence in np.argsort(-lengths.sum(axis=1), kind="stable"):
        chosen = (room >= lengths[sentence]).all(axis=1).argmax()
        row[sentence] = chosen
        columns[sentence] = width - room[chosen]
        room[chosen] -= lengths[sentence]
    return row, columns


def for_each_query(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values [tokens, heads, size], repeated for each of the query heads that share them."""
    group = queries.shape[1] // keys.shape[1]
    if group == 1:
        return keys, values
    return keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
