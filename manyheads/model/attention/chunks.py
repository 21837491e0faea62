"""Packed sentences cut into chunks of one size, so that work on them is batched and linear in their length."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.data.examples import positions
from manyheads.model.attention.padding import Rows, aligned

_LARGEST = 128


@dataclass(frozen=True)
class Chunks:
    """Each is of one sentence, and a sentence's last is padded with zeros."""

    rows: Rows
    sentence: Tensor  # [chunks]
    number: Tensor  # [chunks]: within the sentence
    counts: Tensor  # [sentences]
    most: int  # of those

    @classmethod
    def of(cls, lengths: np.ndarray, device: torch.device) -> Self:
        size = min(aligned(int(lengths.mean())), _LARGEST)
        counts = -(-lengths // size)
        sentence, number = np.repeat(np.arange(len(lengths)), counts), positions(counts)
        sizes = np.minimum(lengths[sentence] - number * size, size)
        rows = Rows.of(sizes, np.arange(len(sizes)), np.zeros_like(sizes), device)
        on_device = {"sentence": sentence, "number": number, "counts": counts}
        return cls(rows, **{name: to_device(x, device) for name, x in on_device.items()}, most=int(counts.max()))

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, heads, size] -> [chunks, heads, width, size]"""
        return self.rows.spread(x) * (self.rows.sentence_at >= 0)[:, None, :, None]

    def totals(self, x: Tensor) -> Tensor:
        """[chunks, ...] -> fp32 or better [sentences, ...]. They are added in order, so a recomputation is the same."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.segment_reduce(x, "sum", lengths=self.counts, unsafe=True)

    def before(self, x: Tensor) -> Tensor:
        """[chunks, a, b, c] -> the sum over each one's earlier chunks.

        It doubles its reach in each round. One running sum over all would let a sentence round another's.
        """

        def from_earlier(x: Tensor, reach: int) -> Tensor:
            return x.roll(reach, 0).where(self.number[:, None, None, None] >= reach, 0)

        for doublings in range((self.most - 1).bit_length()):
            x = x + from_earlier(x, 1 << doublings)
        return from_earlier(x, 1)
