"""Reformer (Kitaev et al., 2020): a key is its query at unit length, and a token sees those that hash as it does.

The paper cuts the sorted tokens into chunks, whose edges depend on later tokens and other buckets. Here a token sees
its `reach` nearest of its bucket on each side. So decoding gives what training did, and no sentence affects another.
"""

from typing import Annotated, Any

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
from manyheads.model.attention.sdpa import state_of
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Site, matrix_elements

_ITSELF, _HIDDEN = -1e5, -1e9  # as scores: a token sees itself only if it sees no other


class Reformer(Heads, Attention, takes_shards=True):
    class Settings(Section):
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

    def forward(self, x: Tensor, tokens: Tokens, sdpa: Any) -> Tensor:
        queries, values = self.qv.heads(x, tokens.count)
        if tokens.rotation is not None:
            queries = self.site.backend.rotate(queries, tokens.rotation)
        queries = queries.to(exact := torch.promote_types(x.dtype, torch.float32))
        keys, buckets = F.normalize(queries, dim=2), self._hashed(queries, tokens)
        given = (self._scaled(queries) * queries.shape[2] ** -0.5, keys, values.to(exact), buckets)
        y = self._step(*given, state_of(sdpa)) if tokens.is_step else self._whole(*given, tokens.lengths)
        if state_of(sdpa) is not None and not tokens.is_step:  # these are prompts
            count = len(tokens.lengths)
            rows = Rows.of(tokens.lengths, np.arange(count), np.zeros(count, np.int64), x.device)
            kept = [rows.spread(each) for each in given[1:]]
            state_of(sdpa)[:] = [*kept[:2], kept[2].where(rows.sentence_at[:, None, :, None] >= 0, -1)]
        return self.out(y.flatten(1).to(x.dtype))

    @torch.no_grad()
    def _hashed(self, queries: Tensor, tokens: Tokens) -> Tensor:
        """[tokens, heads, rounds]"""
        turned = torch.tensordot(queries, self.rotations(tokens).to(queries.dtype), 1)
        return torch.cat([turned, -turned], 3).argmax(3)

    def _whole(self, queries: Tensor, keys: Tensor, values: Tensor, buckets: Tensor, lengths: np.ndarray) -> Tensor:
        """Each round attends in its own order, to the pairs that no earlier round had. One softmax then joins them."""
        (count, heads, _), reach, device = queries.shape, self.settings.reach, queries.device
        sentence = to_device(np.repeat(np.arange(len(lengths)), lengths), device)
        groups = (torch.arange(heads, device=device)[:, None] * len(lengths) + sentence) * self.settings.buckets
        groups, orders = (groups.flatten() + buckets.permute(2, 1, 0).flatten(1)).sort(stable=True)
        places = orders.argsort()  # [rounds, heads x tokens]: all the heads are sorted as one sequence
        # Two tokens are within reach in a round if their codes are.
        codes = (groups * (reach + 1) + torch.arange(heads * count, device=device)).gather(1, places)
        queries, keys, values = (x.transpose(0, 1).flatten(0, 1) for x in (queries, keys, values))
        sides = (1, 0) if self.site.is_causal else (1, 1)

        def blocks(x: Tensor, around: tuple[int, int] = (0, 0), padding: int = 0) -> Tensor:
            """[sorted, size] -> [blocks, size, tokens], with those of the blocks around."""
            edges = (reach * around[0], reach * around[1] + -len(x) % reach)
            return F.pad(x, (0, 0, *edges), value=padding).unfold(0, reach * (1 + sum(around)), reach)

        outputs, totals = [], []
        for number, order in enumerate(orders):
            own = codes[: number + 1, order].T
            ahead = blocks(own, sides, -2 * reach)[:, :, None] - blocks(own)[..., None]  # [blocks, rounds, query, key]
            is_near = ahead.abs() <= reach
            is_new = is_near[:, -1] & ~is_near[:, :-1].any(1) & (ahead[:, -1] <= reach * sides[1])
            scores = blocks(queries.index_select(0, order)).mT @ blocks(keys.index_select(0, order), sides)
            scores = scores.where(is_new & (ahead[:, -1] != 0), torch.where(is_new, _ITSELF, _HIDDEN))
            found = scores.softmax(2) @ blocks(values.index_select(0, order), sides).mT
            outputs.append(found.flatten(0, 1).index_select(0, places[number]))
            totals.append(scores.logsumexp(2).flatten().index_select(0, places[number]))
        y = (torch.stack(outputs) * torch.stack(totals).softmax(0)[..., None]).sum(0)
        return y.unflatten(0, (heads, count)).transpose(0, 1)

    def _step(self, queries: Tensor, keys: Tensor, values: Tensor, buckets: Tensor, state: list[Tensor]) -> Tensor:
        """The state is the keys, values and buckets so far, as [hypotheses, heads, tokens, size]."""
        newest = [x[:, :, None] for x in (keys, values, buckets)]
        state[:] = [torch.cat(both, 2) for both in zip(state, newest, strict=True)] if state else newest
        is_alike = state[2] == newest[2]
        is_near = (is_alike & (is_alike.flip(2).cumsum(2).flip(2) <= self.settings.reach + 1)).any(3)
        scores = (state[0] @ queries[..., None])[..., 0].where(is_near, _HIDDEN)
        scores[..., -1] = _ITSELF
        return (scores.softmax(2)[:, :, None] @ state[1])[:, :, 0]

    def flops(self, tokens: float, keys: float) -> float:
        config, seen = self.site.config, self.settings.rounds * self.settings.reach * (2 if self.site.is_causal else 3)
        return 2 * tokens * (matrix_elements(self) + seen * config.heads * (config.key_size + config.value_size))
