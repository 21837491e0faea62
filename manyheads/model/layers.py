"""The encoder and decoder layers (sections 3.1 and 3.3). Every tensor here is [tokens, d_model]."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.config.schema import ModelConfig
from manyheads.model.attention import CrossAttention, Past, SelfAttention
from manyheads.model.batch import Batch, Tokens
from manyheads.model.dropout import dropout
from manyheads.model.spans import Spans
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import ONES, ZEROS, Init, new_parameter, xavier_bound
from manyheads.parallel.tensor import SplitInputLinear, SplitOutputLinear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu, "swish": F.silu}


class LayerNorm(nn.Module):
    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.weight = new_parameter((d_model,), ONES)
        self.bias = new_parameter((d_model,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__()
        init = Init("uniform", (xavier_bound(config.d_model, config.d_ff),))
        self.up = SplitOutputLinear(config.d_model, config.d_ff, init, group, bias=True)
        self.activation = _ACTIVATIONS[config.activation]
        self.down = SplitInputLinear(config.d_ff, config.d_model, init, group, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig, group: Group, place: str) -> None:
        super().__init__()
        self.config, self.place = config, place
        self.self_attention = SelfAttention(config, group, f"{place}.self_attention")
        self.feed_forward = FeedForward(config, group)
        self.norms = nn.ModuleDict({name: LayerNorm(config.d_model) for name in ("self_attention", "feed_forward")})

    def residual(self, name: str, x: Tensor, tokens: Tokens, sublayer: Callable[..., Tensor], *context: Any) -> Tensor:
        """`LayerNorm(x + Dropout(Sublayer(x)))`, or with pre-norm `x + Dropout(Sublayer(LayerNorm(x)))`."""
        norm, pre_norm = self.norms[name], self.config.norm == "pre"
        y = sublayer(norm(x) if pre_norm else x, *context)
        x = dropout(y, self.config.dropout, tokens, f"{self.place}.{name}", add_to=x)
        return x if pre_norm else norm(x)


class EncoderLayer(_Layer):
    def forward(self, x: Tensor, source: Tokens, spans: Spans) -> Tensor:
        x = self.residual("self_attention", x, source, self.self_attention, spans, source)
        return self.residual("feed_forward", x, source, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, config: ModelConfig, group: Group, place: str) -> None:
        super().__init__(config, group, place)
        self.cross_attention = CrossAttention(config, group, f"{place}.cross_attention")
        self.norms["cross_attention"] = LayerNorm(config.d_model)

    def forward(self, x: Tensor, memory: Tensor, batch: Batch) -> Tensor:
        target = batch.target
        x = self.residual("self_attention", x, target, self.self_attention, batch.decoder_spans, target)
        x = self.residual("cross_attention", x, target, self.cross_attention, memory, batch.cross_spans, target)
        return self.residual("feed_forward", x, target, self.feed_forward)

    def step(self, x: Tensor, newest: Tokens, past: Past, parents: Tensor, remembered: list[Tensor]) -> Tensor:
        """`forward` for the newest token of each hypothesis."""
        x = self.residual("self_attention", x, newest, self.self_attention.step, past, parents)
        x = self.residual("cross_attention", x, newest, self.cross_attention.step, remembered)
        return self.residual("feed_forward", x, newest, self.feed_forward)
