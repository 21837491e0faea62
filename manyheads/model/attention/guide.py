"""A micro-batch's given alignments, and how far one head's attention is from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.data.examples import Examples
from manyheads.data.links import LINKS


@dataclass(frozen=True)
class Guide:
    """The links of a micro-batch, laid out with a row for each pair.

    A link applies where its target token is the decoder's input, one place after its label. Only there has the model
    seen the token, and so can know where it came from (Chen et al., 2020).
    """

    target_tokens: Tensor  # [pairs, longest target]: indices among the packed tokens
    source_tokens: Tensor  # [pairs, longest source]
    is_padding: Tensor  # [pairs, 1, longest source]
    links: Tensor  # [3, links]: each one's pair, and its places in the target and in the source
    owners: Tensor  # [links]: the index of each one's target token among the packed tokens
    shares: Tensor  # [links]: those of one token sum to 1

    @classmethod
    def of(cls, examples: Examples, device: torch.device) -> Self:
        """Lay out the links of these examples."""
        links = examples.further[LINKS]
        labels, keys = links.tokens.astype(np.int64).reshape(-1, 2).T
        queries = labels + 1
        pairs = np.repeat(np.arange(len(examples)), links.lengths // 2)
        owners = examples.target.starts[pairs] + queries
        shares = 1 / np.bincount(owners)[owners]
        rows = []
        for side in (examples.target, examples.source):
            places = np.arange(side.lengths.max())
            rows.append(side.starts[:, None] + np.minimum(places, side.lengths[:, None] - 1))
        is_padding = np.arange(examples.source.lengths.max()) >= examples.source.lengths[:, None, None]
        arrays = (*rows, is_padding, np.stack([pairs, queries, keys]), owners, shares.astype(np.float32))
        return cls(*(to_device(array, device) for array in arrays))

    def cross_entropy(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return, for each target token, the cross-entropy of one head's attention against the token's links.

        `queries` is [target tokens, size], and `keys` is [source tokens, size]. A token with no links gives 0.
        """
        dtype = torch.promote_types(queries.dtype, torch.float32)
        scores = queries[self.target_tokens].to(dtype) @ keys[self.source_tokens].to(dtype).mT
        log_weights = (scores * queries.shape[1] ** -0.5).masked_fill(self.is_padding, -torch.inf).log_softmax(2)
        of_links = -log_weights[tuple(self.links)] * self.shares
        return of_links.new_zeros(len(queries)).index_add(0, self.owners, of_links)
