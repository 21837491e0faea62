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
    """A layout of packed tokens in chunks of one width.

    Each chunk is of one sentence, and a sentence's last is padded with zeros.
    """

    rows: Rows
    sentence: Tensor  # [chunks]
    number: Tensor  # [chunks]: within the sentence
    counts: Tensor  # [sentences]
    most: int  # of those

    @classmethod
    def of(cls, lengths: np.ndarray, device: torch.device) -> Self:
        """Cut sentences of these lengths into chunks about as wide as their mean length, up to a limit."""
        size = min(aligned(int(lengths.mean())), _LARGEST)
        counts = -(-lengths // size)
        sentence = np.repeat(np.arange(len(lengths)), counts)
        number = positions(counts)
        sizes = np.minimum(lengths[sentence] - number * size, size)
        rows = Rows.of(sizes, np.arange(len(sizes)), np.zeros_like(sizes), device)
        return cls(
            rows=rows,
            sentence=to_device(sentence, device),
            number=to_device(number, device),
            counts=to_device(counts, device),
            most=int(counts.max()),
        )

    def spread(self, x: Tensor) -> Tensor:
        """Lay tokens out in chunks, with zeros as padding: [tokens, heads, size] -> [chunks, heads, width, size]."""
        return self.rows.spread(x) * (self.rows.sentence_at >= 0)[:, None, :, None]

    def totals(self, x: Tensor) -> Tensor:
        """Return the sum over each sentence's chunks: [chunks, ...] -> fp32 or better [sentences, ...].

        They are added in order, so a recomputation is the same.
        """
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.segment_reduce(x, "sum", lengths=self.counts, unsafe=True)

    def before(self, x: Tensor) -> Tensor:
        """Return for each chunk the sum over its sentence's earlier chunks: [chunks, a, b, c] -> the same.

        It doubles its reach in each round. One running sum over all would let a sentence round another's.
        """

        def from_earlier(x: Tensor, reach: int) -> Tensor:
            return x.roll(reach, 0).where(self.number[:, None, None, None] >= reach, 0)

        for doublings in range((self.most - 1).bit_length()):
            x = x + from_earlier(x, 1 << doublings)
        return from_earlier(x, 1)
