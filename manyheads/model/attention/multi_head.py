"""Multi-head attention (section 3.2). Each tensor rank has whole heads.

Projections are fused, with their rows ordered by head: a head's query rows, then its key rows, then its value rows.
With grouped queries, the rows of all the queries that share a key come before it.
"""

from typing import Any

from torch import Tensor, nn

from manyheads.backends.noise import noise_key
from manyheads.model.attention.base import Attention
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Tokens
from manyheads.model.norms import RMSNorm
from manyheads.model.sublayer import Site, Sublayer, matrix_elements
from manyheads.parallel.parameters import Init, xavier
from manyheads.parallel.tensor import ColumnParallelLinear


class Projection(ColumnParallelLinear):
    """[tokens, d_model] -> [tokens, heads, size] for each of the named parts, in one product."""

    def __init__(self, site: Site, *names: str) -> None:
        config = site.config
        groups = config.key_heads
        sizes = {name: config.value_size if name == "value" else config.key_size for name in names}
        parts = {name: size * (config.heads // groups if name == "query" else 1) for name, size in sizes.items()}
        bounds = sum((xavier(config.d_model, groups * rows).scales * rows for rows in parts.values()), ())
        sides = config.d_model, groups * len(bounds)
        super().__init__(*sides, Init("uniform", bounds), site.group, site.backend, config.attention_bias)
        self.parts, self._rows, self._sizes = parts, tuple(parts.values()), tuple(sizes.values())
        self.takes_shards = site.takes_shards and "query" in names  # the encoder's output is whole

    def heads(self, x: Tensor, tokens: int | None = None) -> tuple[Tensor, ...]:
        """`tokens` is their count without the shards' padding."""
        fused = (self(x)[:tokens] if self.takes_shards else self(x)).unflatten(-1, (-1, sum(self._rows)))
        parts = fused.split(self._rows, dim=-1) if self._rows[1:] else (fused,)
        return tuple(
            part.unflatten(-1, (-1, size)).flatten(1, 2) for part, size in zip(parts, self._sizes, strict=True)
        )


class Heads(Sublayer):
    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        config = site.config
        self.rate = config.attention_dropout
        self.query_gain = 1 if config.scale_attention else config.key_size**0.5  # the kernels divide by this
        self.out = site.row_parallel(config.heads * config.value_size, config.d_model, config.attention_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(config.key_size, site.backend, site.group) if config.qk_norm else nn.Identity() for _ in range(2)
        )

    def _scaled(self, queries: Tensor) -> Tensor:
        queries = self.query_norm(queries)
        return queries if self.query_gain == 1 else queries * self.query_gain

    def _dropout_rate(self, tokens: Tokens) -> float:
        """The kernel draws its own mask. Seeding it here makes a resumed run, on the same layout, draw the same."""
        if not (self.rate and (noise := tokens.noise)):
            return 0.0
        site = self.site
        site.backend.seed_generator(noise_key(noise.seed, noise.step, noise.offset, site.name, site.group.rank))
        return self.rate


class MultiHeadAttention(Heads, Attention, compiles=True, takes_shards=True, captures=True):
    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.qkv = Projection(site, "query", "key", "value")

    def forward(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        queries, keys, values = self.qkv.heads(x, tokens.count)
        queries, keys = self._scaled(queries), self.key_norm(keys)
        if tokens.rotation is not None:
            queries, keys = (self.site.backend.rotate(part, tokens.rotation) for part in (queries, keys))
        return self.out(self.attend(queries, keys, values, tokens, sdpa).flatten(1))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        return sdpa(queries, keys, values, self._dropout_rate(tokens), tokens.bias)


class CrossAttention(Heads, compiles=True, takes_shards=True, captures=True):
    def __init__(self, site: Site, settings: None = None) -> None:
        super().__init__(site)
        self.q, self.kv = Projection(site, "query"), Projection(site, "key", "value")

    def forward(self, x: Tensor, tokens: Tokens, sdpa: Any, memory: Tensor | None) -> Tensor:
        """[target tokens, d_model] and [source tokens, d_model] -> [target tokens, d_model]

        After the first step of decoding there is no `memory`, since `sdpa` has kept its keys and values.
        """
        queries, keys, values = self._scaled(self.q.heads(x, tokens.count)[0]), None, None
        if memory is not None:
            keys, values = self.kv.heads(memory)
            keys = self.key_norm(keys)
        return self.out(sdpa(queries, keys, values, self._dropout_rate(tokens)).flatten(1))

    def flops(self, tokens: float, keys: float) -> float:
        config = self.site.config
        pairing = tokens * keys * config.heads * (config.key_size + config.value_size)
        return super().flops(tokens, keys) + 2 * (pairing + (keys - tokens) * matrix_elements(self.kv))
