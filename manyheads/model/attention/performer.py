"""Performer (Choromanski et al., 2021): the softmax's kernel is estimated by positive, orthogonal random features.

A query then needs only the sum over its keys of features x value, which in decoding is a state of constant size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.config.schema import Config
from manyheads.config.section import Section, Width
from manyheads.model.attention.approximate import Draws, check_scores_are_not_needed
from manyheads.model.attention.chunks import Chunks
from manyheads.model.attention.multi_head import MultiHeadAttention
from manyheads.model.attention.padding import for_each_query
from manyheads.model.attention.sdpa import state_of
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Site, matrix_elements

FLOOR = 1e-6  # of a key's features: keys whose features all underflow get equal weights


class Performer(MultiHeadAttention, takes_shards=True):
    class Settings(Section):
        features: Width = 128
        redraw: bool = True  # in each step

    @classmethod
    def check(cls, config: Config) -> None:
        check_scores_are_not_needed(config.model)

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.directions = Draws(site, self._directions, settings.redraw)

    def _directions(self, rng: np.random.Generator) -> np.ndarray:
        """[features, d_k]: each is Gaussian, and those of a block are orthogonal."""
        size = self.site.config.key_size
        bases, triangles = np.linalg.qr(rng.normal(size=(-(-self.settings.features // size), size, size)))
        units = (bases.swapaxes(1, 2) * np.sign(triangles.diagonal(0, 1, 2))[..., None]).reshape(-1, size)
        return (units * np.sqrt(rng.chisquare(size, (len(units), 1))))[: self.settings.features]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, sdpa: Any) -> Tensor:
        given, exact = queries.dtype, torch.promote_types(queries.dtype, torch.float32)  # 16 bits cannot hold the sums
        keys, values = for_each_query(queries, keys, values)
        queries, keys = (x.to(exact) * x.shape[2] ** -0.25 for x in (queries, keys))
        values = F.pad(values.to(exact), (0, 1), value=1)  # so that the last sum is that of the weights
        sums = (self._step if tokens.is_step else self._whole)(queries, keys, values, tokens, state_of(sdpa))
        return (sums[..., :-1] / sums[..., -1:]).to(given)

    def _features(self, queries: Tensor, keys: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Any factor of a query's cancels. A key's squared length goes in as one more input, to save a pass."""
        directions = self.directions(tokens).to(queries.dtype)
        keys = torch.cat([keys, keys.square().sum(-1, keepdim=True)], -1)
        of_keys = F.linear(keys, F.pad(directions, (0, 1), value=-0.5)).exp_() + FLOOR
        return F.linear(queries, directions).softmax(-1), of_keys

    def _whole(
        self, queries: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, state: list[Tensor] | None
    ) -> Tensor:
        chunks = Chunks.of(tokens.lengths, queries.device)
        # Laid out first, since the features are several times as large.
        queries, keys, values = (
            x.contiguous() for x in (*map(chunks.rows.spread, (queries, keys)), chunks.spread(values))
        )
        queries, keys = self._features(queries, keys, tokens)
        summed = values.mT @ keys  # [chunks, heads, size, features]
        if state is not None:  # these are prompts
            state[:] = [chunks.totals(summed)]
        if self.site.is_causal:
            return chunks.rows.pack(queries @ chunks.before(summed).mT + (queries @ keys.mT).tril_() @ values)
        return chunks.rows.pack(queries @ chunks.totals(summed).index_select(0, chunks.sentence).mT)

    def _step(self, queries: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, state: list[Tensor]) -> Tensor:
        queries, keys = self._features(queries, keys, tokens)
        state[:] = [sum(state, values[..., None] * keys[:, :, None])]
        return (state[0] @ queries[..., None])[..., 0]

    def flops(self, tokens: float, keys: float) -> float:
        config = self.site.config
        pairing = 2 * self.settings.features * config.heads * (config.key_size + config.value_size)
        return 2 * tokens * (matrix_elements(self) + pairing)
