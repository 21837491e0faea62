"""Reformer (Kitaev et al., 2020): a key is its query at unit length, and a token sees those that hash as it does.

The paper cuts the sorted tokens into chunks, whose edges depend on later tokens and other buckets. Here a token sees
its `reach` nearest of its bucket on each side. So decoding gives what training did, and no sentence affects another.
"""

from typing import Annotated, Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.limits import MOST_WIDTH
from manyheads.config.schema import Config
from manyheads.config.section import Section, Width
from manyheads.errors import UserError
from manyheads.model.attention.approximate import Draws, check_scores_are_not_needed
from manyheads.model.attention.base import Attention
from manyheads.model.attention.multi_head import Heads, Projection
from manyheads.model.attention.padding import Rows
from manyheads.model.attention.sdpa import AttentionBackend, state_of
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Site, matrix_elements

# As scores: a token sees itself only if it sees no other.
_ITSELF = -1e5
_HIDDEN = -1e9


class Reformer(Heads, Attention, takes_shards=True):
    """Self-attention in which a token sees only its nearest neighbours among those that hash to its bucket."""

    class Settings(Section):
        """The settings of Reformer."""

        buckets: Annotated[int, Field(gt=0, le=MOST_WIDTH, multiple_of=2)] = 8
        rounds: Annotated[int, Field(gt=0, le=64)] = 2
        reach: Width = 32

    @classmethod
    def check(cls, config: Config) -> None:
        model = config.model
        check_scores_are_not_needed(model)
        if model.qk_norm or model.key_heads < model.heads:
            raise UserError(
                "model.attention=reformer makes keys of its queries: unset model.kv_heads and model.qk_norm"
            )

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.qv = Projection(site, "query", "value")
        shape = (site.config.key_size, settings.rounds, settings.buckets // 2)
        self.rotations = Draws(site, lambda rng: rng.normal(size=shape))

    def forward(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        queries, values = self.qv.heads(x, tokens.count)
        if tokens.rotation is not None:
            queries = self.site.backend.rotate(queries, tokens.rotation)
        exact = torch.promote_types(x.dtype, torch.float32)
        queries = queries.to(exact)
        keys = F.normalize(queries, dim=2)
        buckets = self._hashed(queries, tokens)
        queries = self._scaled(queries) * queries.shape[2] ** -0.5
        values = values.to(exact)
        state = state_of(sdpa)
        if tokens.is_step:
            y = self._step(queries, keys, values, buckets, cast(list[Tensor], state))
        else:
            y = self._whole(queries, keys, values, buckets, tokens.lengths)
            if state is not None:  # these are prompts
                state[:] = _state_after_prompts(keys, values, buckets, tokens.lengths)
        return self.out(y.flatten(1).to(x.dtype))

    @torch.no_grad()
    def _hashed(self, queries: Tensor, tokens: Tokens) -> Tensor:
        """Return each token's bucket in each round: [tokens, heads, d_k] -> [tokens, heads, rounds]."""
        turned = torch.tensordot(queries, self.rotations(tokens).to(queries.dtype), 1)
        return torch.cat([turned, -turned], 3).argmax(3)

    def _whole(self, queries: Tensor, keys: Tensor, values: Tensor, buckets: Tensor, lengths: np.ndarray) -> Tensor:
        """Attend within whole sentences of these lengths, and return [tokens, heads, size].

        Each round attends in its own order, to the pairs that no earlier round had. One softmax then joins them.
        """
        count, heads, _ = queries.shape
        reach = self.settings.reach
        device = queries.device
        sentence = to_device(np.repeat(np.arange(len(lengths)), lengths), device)
        groups = (torch.arange(heads, device=device)[:, None] * len(lengths) + sentence) * self.settings.buckets
        groups, orders = (groups.flatten() + buckets.permute(2, 1, 0).flatten(1)).sort(stable=True)
        places = orders.argsort()  # [rounds, heads x tokens]: all the heads are sorted as one sequence
        # Two tokens are within reach in a round if their codes are.
        codes = (groups * (reach + 1) + torch.arange(heads * count, device=device)).gather(1, places)
        queries, keys, values = (x.transpose(0, 1).flatten(0, 1) for x in (queries, keys, values))
        sides = (1, 0) if self.site.is_causal else (1, 1)

        def blocks(x: Tensor, around: tuple[int, int] = (0, 0), padding: int = 0) -> Tensor:
            """Cut [sorted, size] into [blocks, size, tokens], each with the tokens of the blocks around it."""
            edges = (reach * around[0], reach * around[1] + -len(x) % reach)
            return F.pad(x, (0, 0, *edges), value=padding).unfold(0, reach * (1 + sum(around)), reach)

        outputs = []
        totals = []
        for number, order in enumerate(orders):
            sorted_codes = codes[: number + 1, order].T
            # [blocks, rounds, query, key]
            ahead = blocks(sorted_codes, sides, -2 * reach)[:, :, None] - blocks(sorted_codes)[..., None]
            is_near = ahead.abs() <= reach
            is_new = is_near[:, -1] & ~is_near[:, :-1].any(1) & (ahead[:, -1] <= reach * sides[1])
            scores = blocks(queries.index_select(0, order)).mT @ blocks(keys.index_select(0, order), sides)
            scores = scores.where(is_new & (ahead[:, -1] != 0), torch.where(is_new, _ITSELF, _HIDDEN))
            attended = scores.softmax(2) @ blocks(values.index_select(0, order), sides).mT
            outputs.append(attended.flatten(0, 1).index_select(0, places[number]))
            totals.append(scores.logsumexp(2).flatten().index_select(0, places[number]))
        y = (torch.stack(outputs) * torch.stack(totals).softmax(0)[..., None]).sum(0)
        return y.unflatten(0, (heads, count)).transpose(0, 1)

    def _step(self, queries: Tensor, keys: Tensor, values: Tensor, buckets: Tensor, state: list[Tensor]) -> Tensor:
        """Add the newest tokens to `state`, attend from them, and return [hypotheses, heads, size].

        The state is the keys, values and buckets so far, as [hypotheses, heads, tokens, size].
        """
        newest = [x[:, :, None] for x in (keys, values, buckets)]
        state[:] = [torch.cat(both, 2) for both in zip(state, newest, strict=True)] if state else newest
        is_alike = state[2] == newest[2]
        is_near = (is_alike & (is_alike.flip(2).cumsum(2).flip(2) <= self.settings.reach + 1)).any(3)
        scores = (state[0] @ queries[..., None])[..., 0].where(is_near, _HIDDEN)
        scores[..., -1] = _ITSELF
        return (scores.softmax(2)[:, :, None] @ state[1])[:, :, 0]

    def flops(self, tokens: float, keys: float) -> float:
        config = self.site.config
        blocks_seen = 2 if self.site.is_causal else 3
        seen = self.settings.rounds * self.settings.reach * blocks_seen
        return 2 * tokens * (matrix_elements(self) + seen * config.heads * (config.key_size + config.value_size))


def _state_after_prompts(keys: Tensor, values: Tensor, buckets: Tensor, lengths: np.ndarray) -> list[Tensor]:
    """Return the prompts' keys, values and buckets as [prompts, heads, tokens, size]. Padding is in bucket -1."""
    count = len(lengths)
    rows = Rows.of(lengths, np.arange(count), np.zeros(count, np.int64), keys.device)
    keys, values, buckets = (rows.spread(x) for x in (keys, values, buckets))
    return [keys, values, buckets.where(rows.sentence_at[:, None, :, None] >= 0, -1)]
