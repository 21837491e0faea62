"""The encoder and decoder layers (sections 3.1 and 3.3). Every tensor here is [tokens, d_model]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.config.schema import ModelConfig
from manyheads.model.attention import CrossAttention, SelfAttention
from manyheads.model.batch import Batch, Tokens
from manyheads.model.costs import hidden_features
from manyheads.model.dropout import Place, dropout
from manyheads.model.norms import NORMS
from manyheads.model.spans import Spans
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import Init, xavier_bound
from manyheads.parallel.tensor import SplitInputLinear, SplitOutputLinear


def _gated(gate: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Each unit's gate and value are neighbours, so a tensor split keeps them together."""
    gates, values = x.unflatten(-1, (-1, 2)).movedim(-1, 0).contiguous()  # a CPU is slow on every other number
    return gate(gates) * values


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "gelu": F.gelu,
    "swish": F.silu,
    "swiglu": partial(_gated, F.silu),
    "geglu": partial(_gated, partial(F.gelu, approximate="tanh")),
}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, group: Group, gain: float) -> None:
        super().__init__()
        d_model, d_ff, bound = config.d_model, config.d_ff, xavier_bound(config.d_model, config.d_ff)
        self.up = SplitOutputLinear(d_model, hidden_features(config), Init("uniform", (bound,)), group, config.bias)
        self.activation = _ACTIVATIONS[config.activation]
        self.down = SplitInputLinear(d_ff, d_model, Init("uniform", (gain * bound,)), group, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x, self.activation))


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig, group: Group, place: str, sublayers: list[str], depth: int) -> None:
        super().__init__()
        self.rate, self.pre_norm = config.dropout, config.norm == "pre"
        self.places = {name: Place(f"{place}.{name}") for name in sublayers}
        # With this on each sublayer's last matrix, a stack adds as much variance at any depth.
        self.gain = (len(sublayers) * depth) ** -0.5 if config.init == "depth_scaled" else 1.0
        self.self_attention = SelfAttention(config, group, f"{place}.self_attention", self.gain)
        self.feed_forward = FeedForward(config, group, self.gain)
        self.norms = nn.ModuleDict({name: NORMS[config.norm_type](config.d_model) for name in sublayers})

    def residual(self, name: str, x: Tensor, tokens: Tokens, sublayer: Callable[..., Tensor], *context: Any) -> Tensor:
        """`LayerNorm(x + Dropout(Sublayer(x)))`, or with pre-norm `x + Dropout(Sublayer(LayerNorm(x)))`."""
        norm = self.norms[name]
        y = sublayer(norm(x) if self.pre_norm else x, *context)
        x = dropout(y, self.rate, tokens, self.places[name], add_to=x)
        return x if self.pre_norm else norm(x)


class EncoderLayer(_Layer):
    def __init__(self, config: ModelConfig, group: Group, place: str) -> None:
        super().__init__(config, group, place, ["self_attention", "feed_forward"], config.encoder_layers)

    def forward(self, x: Tensor, source: Tokens, spans: Spans) -> Tensor:
        x = self.residual("self_attention", x, source, self.self_attention, spans, source)
        return self.residual("feed_forward", x, source, self.feed_forward)


class DecoderLayer(_Layer):
    """In a model with no encoder, it has no cross-attention."""

    def __init__(self, config: ModelConfig, group: Group, place: str) -> None:
        self.has_memory = config.encoder_layers > 0
        sublayers = ["self_attention", "feed_forward"] + ["cross_attention"] * self.has_memory
        super().__init__(config, group, place, sublayers, config.decoder_layers)
        if self.has_memory:
            self.cross_attention = CrossAttention(config, group, f"{place}.cross_attention", self.gain)

    def forward(self, x: Tensor, memory: Tensor, target: Tokens, batch: Batch) -> Tensor:
        x = self.residual("self_attention", x, target, self.self_attention, batch.decoder_spans, target)
        if self.has_memory:
            x = self.residual("cross_attention", x, target, self.cross_attention, memory, batch.cross_spans, target)
        return self.residual("feed_forward", x, target, self.feed_forward)

    def step(self, x: Tensor, newest: Tokens, past: Spans, remembered: list[Tensor]) -> Tensor:
        """`forward` for the newest token of each hypothesis."""
        x = self.residual("self_attention", x, newest, self.self_attention, past, newest)
        if self.has_memory:
            x = self.residual("cross_attention", x, newest, self.cross_attention.step, remembered)
        return self.residual("feed_forward", x, newest, self.feed_forward)
