"""Multi-head attention (section 3.2). Each tensor rank has whole heads.

Projections are fused, with their rows ordered by head: a head's query rows, then its key rows, then its value rows.
With grouped queries, the rows of all the queries that share a key come before it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from manyheads.backends.noise import noise_key
from manyheads.model.attention.base import Attention
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Tokens
from manyheads.model.norms import rms_norm_class
from manyheads.model.sublayer import Site, Sublayer, matrix_elements
from manyheads.parallel.parameters import Init, xavier
from manyheads.parallel.tensor import ColumnParallelLinear


class Projection(ColumnParallelLinear):
    """One linear layer that makes several of the queries, keys and values, which `names` lists, in one product."""

    def __init__(self, site: Site, *names: str) -> None:
        config = site.config
        groups = config.key_heads
        sizes = {name: config.value_size if name == "value" else config.key_size for name in names}
        # The rows of each part for one group of heads, and the bound on each row's initial values.
        parts = {name: size * (config.heads // groups if name == "query" else 1) for name, size in sizes.items()}
        bounds: tuple[float, ...] = ()
        for rows in parts.values():
            bounds += xavier(config.d_model, groups * rows).scales * rows
        outputs = groups * len(bounds)
        init = Init("uniform", bounds)
        super().__init__(config.d_model, outputs, init, site.group, site.backend, bool(config.attention_bias))
        self.parts = parts
        self._rows = tuple(parts.values())
        self._sizes = tuple(sizes.values())
        self.takes_shards = site.takes_shards and "query" in names  # the encoder's output is whole

    def heads(self, x: Tensor, tokens: int | None = None) -> tuple[Tensor, ...]:
        """Project `x` [tokens, d_model], and return [tokens, heads, size] for each of the named parts.

        `tokens` is their count without the shards' padding.
        """
        fused = self(x)
        if self.takes_shards:
            fused = fused[:tokens]
        fused = fused.unflatten(-1, (-1, sum(self._rows)))
        parts = fused.split(self._rows, dim=-1) if len(self._rows) > 1 else (fused,)
        return tuple(
            part.unflatten(-1, (-1, size)).flatten(1, 2) for part, size in zip(parts, self._sizes, strict=True)
        )


class Heads(Sublayer):
    """What self-attention and cross-attention share: the output projection, dropout, and norms of queries and keys."""

    is_cross_attention = False

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        config = site.config
        self.rate = config.attention_dropout
        self.query_gain = config.score_scale / config.key_size**-0.5  # the kernels apply the usual scale
        self.out = site.row_parallel(config.heads * config.value_size, config.d_model, config.attention_bias is True)
        has_norms = config.has_qk_norm(self.is_cross_attention)
        self.query_norm, self.key_norm = (
            rms_norm_class(config)(config.key_size, site.backend, site.group) if has_norms else nn.Identity()
            for _ in range(2)
        )

    def _scaled(self, queries: Tensor) -> Tensor:
        """Return the queries after their norm, with the kernels' scaling turned into the model's."""
        queries = self.query_norm(queries)
        return queries if self.query_gain == 1 else queries * self.query_gain

    def _dropout_rate(self, tokens: Tokens) -> float:
        """Return the rate of attention dropout, which is 0 outside training, and seed torch's generator for it.

        The kernel draws its own mask. Seeding it here makes a resumed run, on the same layout, draw the same.
        """
        noise = tokens.noise
        if not (self.rate and noise):
            return 0.0
        site = self.site
        site.backend.seed_generator(noise_key(noise.seed, noise.step, noise.offset, site.name, site.group.rank))
        return self.rate


class MultiHeadAttention(Heads, Attention, compiles=True, takes_shards=True, captures=True, tokenwise=True):
    """The paper's self-attention, with grouped queries, rotation and a bias where the model has them."""

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.qkv = Projection(site, "query", "key", "value")

    def forward(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        queries, keys, values = self.qkv.heads(x, tokens.count)
        queries = self._scaled(queries)
        keys = self.key_norm(keys)
        if tokens.rotation is not None:
            queries, keys = (self.site.backend.rotate(part, tokens.rotation) for part in (queries, keys))
        return self.out(self.attend(queries, keys, values, tokens, sdpa).flatten(1))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        """Return each query's weighted mean of the values. All are [tokens, heads, size].

        An approximate attention overrides this.
        """
        return sdpa(queries, keys, values, self._dropout_rate(tokens), tokens.bias)


class CrossAttention(Heads, compiles=True, takes_shards=True, captures=True, tokenwise=True):
    """The attention of the decoder's tokens to the encoder's output."""

    is_cross_attention = True

    def __init__(self, site: Site, settings: None = None) -> None:
        super().__init__(site)
        self.q = Projection(site, "query")
        self.kv = Projection(site, "key", "value")

    def forward(self, x: Tensor, tokens: Tokens, sdpa: Callable[..., Tensor], memory: Tensor | None) -> Tensor:
        """Let `x` [target tokens, d_model] attend to `memory` [source tokens, d_model]. The result is shaped as `x`.

        After the first step of decoding there is no `memory`, since `sdpa` has kept its keys and values.
        """
        queries = self._scaled(self.q.heads(x, tokens.count)[0])
        keys = None
        values = None
        if memory is not None:
            keys, values = self.kv.heads(memory)
            keys = self.key_norm(keys)
        return self.out(self.attend(queries, keys, values, tokens, sdpa).flatten(1))

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, tokens: Tokens, sdpa: Callable[..., Tensor]
    ) -> Tensor:
        """Return each query's weighted mean of the values. All are [tokens, heads, size]."""
        return sdpa(queries, keys, values, self._dropout_rate(tokens))

    def flops(self, tokens: float, keys: float) -> float:
        config = self.site.config
        pairing = tokens * keys * config.heads * (config.key_size + config.value_size)
        return super().flops(tokens, keys) + 2 * (pairing + (keys - tokens) * matrix_elements(self.kv))
