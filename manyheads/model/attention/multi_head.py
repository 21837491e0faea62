"""Multi-head attention (section 3.2). Each tensor rank has whole heads.

Projections are fused, with their rows ordered by head: a head's query rows, then its key rows, then its value rows.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from manyheads.backends.arrays import additive_mask
from manyheads.backends.generic import Backend
from manyheads.backends.noise import noise_key
from manyheads.config.schema import ModelConfig
from manyheads.model.attention.padding import Rows
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Tokens
from manyheads.model.norms import RMSNorm
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import Init, xavier_bound
from manyheads.parallel.tensor import ColumnParallelLinear, RowParallelLinear


class _Projection(ColumnParallelLinear):
    """[tokens, d_model] -> [tokens, heads, size] for each of `sizes`, in one product."""

    def __init__(self, config: ModelConfig, group: Group, backend: Backend, *sizes: int) -> None:
        bounds = [xavier_bound(config.d_model, config.heads * size) for size in sizes for _ in range(size)]
        super().__init__(config.d_model, config.heads * sum(sizes), Init("uniform", tuple(bounds)), group, backend)
        self.sizes = sizes

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        fused = self(x).unflatten(-1, (-1, sum(self.sizes)))
        return fused.split(self.sizes, dim=-1) if self.sizes[1:] else (fused,)


class _Attention(nn.Module):
    def __init__(self, config: ModelConfig, group: Group, backend: Backend, place: str, gain: float) -> None:
        super().__init__()
        self.backend, self.rate, self.place = backend, config.attention_dropout, f"{place} {group.rank}"
        self.query_gain = 1 if config.scale_attention else config.key_size**0.5  # the kernels divide by this
        width = config.heads * config.value_size
        init = Init("uniform", (gain * xavier_bound(width, config.d_model),))
        self.out = RowParallelLinear(width, config.d_model, init, group, backend)
        self.query_norm, self.key_norm = (
            RMSNorm(config.key_size, group) if config.qk_norm else nn.Identity() for _ in range(2)
        )

    def finish_queries(self, queries: Tensor) -> Tensor:
        queries = self.query_norm(queries)
        return queries if self.query_gain == 1 else queries * self.query_gain

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: AttentionBackend,
        tokens: Tokens,
        bias: Tensor | None = None,
    ) -> Tensor:
        rate = 0.0
        if self.rate and (noise := tokens.noise):
            # The kernel draws its own mask. Seeding it here makes a resumed run, on the same layout, draw the same.
            rate = self.rate
            self.backend.seed_attention_dropout(noise_key(noise.seed, noise.step, noise.offset, self.place))
        return self.out(spans.attend(queries, keys, values, rate, bias).flatten(1))


class SelfAttention(_Attention):
    def __init__(self, config: ModelConfig, group: Group, backend: Backend, place: str, gain: float) -> None:
        super().__init__(config, group, backend, place, gain)
        self.qkv = _Projection(config, group, backend, config.key_size, config.key_size, config.value_size)

    def forward(self, x: Tensor, spans: AttentionBackend, tokens: Tokens) -> Tensor:
        """[tokens, d_model] -> the same"""
        queries, keys, values = self.qkv.heads(x)
        queries, keys = self.finish_queries(queries), self.key_norm(keys)
        if tokens.rotation is not None:
            queries, keys = (self.backend.rotate(part, tokens.rotation) for part in (queries, keys))
        return self.attend(queries, keys, values, spans, tokens, tokens.bias)


class CrossAttention(_Attention):
    def __init__(self, config: ModelConfig, group: Group, backend: Backend, place: str, gain: float) -> None:
        super().__init__(config, group, backend, place, gain)
        self.q = _Projection(config, group, backend, config.key_size)
        self.kv = _Projection(config, group, backend, config.key_size, config.value_size)

    def forward(self, x: Tensor, memory: Tensor, spans: AttentionBackend, tokens: Tokens) -> Tensor:
        """[target tokens, d_model] and [source tokens, d_model] -> [target tokens, d_model]"""
        return self.attend(self._queries(x), *self._keys_and_values(memory), spans, tokens)

    def remember(self, memory: Tensor, rows: Rows) -> tuple[Tensor, ...]:
        """What `step` needs of the source: keys and values [sentences, heads, width, size], and their mask."""
        keys, values = (rows.spread(part).contiguous() for part in self._keys_and_values(memory))
        return keys, values, additive_mask(rows.sentence_at[:, None, None] >= 0, memory.dtype)

    def step(self, x: Tensor, remembered: Sequence[Tensor]) -> Tensor:
        """[hypotheses, d_model] -> the same. A sentence's hypotheses are neighbours, and share its keys."""
        keys, values, mask = remembered
        queries = self._queries(x).unflatten(0, (len(keys), -1)).transpose(1, 2)
        return self.out(self.backend.attend_in_rows(queries, keys, values, mask).transpose(1, 2).reshape(len(x), -1))

    def _queries(self, x: Tensor) -> Tensor:
        return self.finish_queries(self.q.heads(x)[0])

    def _keys_and_values(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.kv.heads(memory)
        return self.key_norm(keys), values
