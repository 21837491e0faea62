"""Attention for tokens that the ranks of a context group divide."""

from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.parallel.context import Division


@dataclass(frozen=True)
class ExchangedAttention:
    """A backend that takes this rank's tokens with all their heads, and attends over all the tokens with some heads."""

    whole: AttentionBackend  # for all the tokens
    queries: Division
    keys: Division

    def distances(self) -> Tensor:
        """Return how far each key is ahead of each query, among all the tokens."""
        return self.whole.distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        group = self.queries.group
        sizes = [keys.shape[2], values.shape[2]]
        keys, values = self.keys.to_heads(torch.cat([keys, values], 2)).split(sizes, 2)
        own_bias = None if bias is None else bias.chunk(group.size)[group.rank]
        return self.queries.to_tokens(self.whole(self.queries.to_heads(queries), keys, values, dropout, own_bias))
