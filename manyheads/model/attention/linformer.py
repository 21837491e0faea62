"""Linformer (Wang et al., 2020): keys and values are first projected along the sentence, to a few of each.

That mixes in later tokens, so a decoder keeps full attention.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.config.schema import Config
from manyheads.config.section import Section, Width
from manyheads.model.attention.approximate import check_scores_are_not_needed
from manyheads.model.attention.chunks import Chunks
from manyheads.model.attention.multi_head import MultiHeadAttention
from manyheads.model.attention.padding import for_each_query
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Site, matrix_elements
from manyheads.parallel.parameters import Init, new_parameter
from manyheads.parallel.tensor import copy_to_group


class Linformer(MultiHeadAttention, takes_shards=True):
    """The heads share the paper's E and F, which lie side by side in `projections`: [places, 2 x rank]."""

    class Settings(Section):
        rank: Width = 128

    @classmethod
    def check(cls, config: Config) -> None:
        if config.model.encoder_layers:
            check_scores_are_not_needed(config.model)

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        if not site.is_causal:
            places = site.config.max_positions
            self.projections = new_parameter((places, 2 * settings.rank), Init("normal", (places**-0.5,)))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        if self.site.is_causal:
            return super().attend(queries, keys, values, tokens, sdpa)
        chunks, backend = Chunks.of(tokens.lengths, queries.device), self.site.backend
        own = backend.look_up(copy_to_group(self.projections, self.site.group), tokens.positions)
        keys, values = (
            chunks.totals(weights.mT @ chunks.rows.spread(x)).index_select(0, chunks.sentence).to(x.dtype)
            for weights, x in zip(
                torch.chunk(chunks.spread(own[:, None]), 2, dim=3), for_each_query(queries, keys, values), strict=True
            )
        )  # [chunks, heads, rank, size]
        return chunks.rows.pack(F.scaled_dot_product_attention(chunks.rows.spread(queries), keys, values))

    def flops(self, tokens: float, keys: float) -> float:
        if self.site.is_causal:
            return super().flops(tokens, keys)
        config = self.site.config
        pairing = 2 * self.settings.rank * config.heads * (config.key_size + config.value_size)
        return 2 * tokens * (matrix_elements(self.qkv) + matrix_elements(self.out) + pairing)
