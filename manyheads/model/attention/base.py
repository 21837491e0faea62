"""The interface of self-attention."""

from torch import Tensor

from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.attention.sparse import keys_seen
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Sublayer


class Attention(Sublayer):
    def forward(self, x: Tensor, tokens: Tokens, sdpa: AttentionBackend) -> Tensor:
        """[tokens, d_model] -> the same.

        Call `sdpa(queries, keys, values)` once, on [tokens, heads, size]. It keeps each token within its sentence and
        masks the future. In decoding, `x` holds the newest tokens only, and `sdpa` remembers the keys and values.
        A module that does without it has `tokens.lengths`, and in decoding `tokens.is_step` and `state_of(sdpa)`.
        """
        raise NotImplementedError

    def flops(self, tokens: float, keys: float) -> float:
        config = self.site.config
        pairs = tokens * keys_seen(config, self.site.window, keys, self.site.is_causal)
        return super().flops(tokens, keys) + 2 * pairs * config.heads * (config.key_size + config.value_size)
