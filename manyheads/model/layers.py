"""The encoder and decoder layers (sections 3.1 and 3.3). Every tensor here is [tokens, d_model]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from manyheads.backends.generic import Backend
from manyheads.config.schema import ModelConfig
from manyheads.model.attention.multi_head import CrossAttention, SelfAttention
from manyheads.model.attention.padding import Rows
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.batch import Batch, Tokens
from manyheads.model.costs import hidden_features
from manyheads.model.dropout import Dropout
from manyheads.model.norms import new_norm
from manyheads.parallel.grid import Group
from manyheads.parallel.parameters import Init, xavier_bound
from manyheads.parallel.tensor import ColumnParallelLinear, RowParallelLinear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu_, "gelu": F.gelu, "swish": F.silu}


class FeedForward(nn.Module):
    """With a gate, each unit's gate and value are neighbours, so that a tensor split keeps them together."""

    def __init__(self, config: ModelConfig, group: Group, backend: Backend, gain: float) -> None:
        super().__init__()
        self.backend, self.kind, self.is_gated = backend, config.activation, config.is_gated
        d_model, d_ff, bound = config.d_model, config.d_ff, xavier_bound(config.d_model, config.d_ff)
        self.up = ColumnParallelLinear(
            d_model, hidden_features(config), Init("uniform", (bound,)), group, backend, config.bias
        )
        self.down = RowParallelLinear(d_ff, d_model, Init("uniform", (gain * bound,)), group, backend, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        return self.down(self.backend.gated(hidden, self.kind) if self.is_gated else _ACTIVATIONS[self.kind](hidden))


class Layer(nn.Module):
    """The unit that is compiled, recomputed, and gathered by ZeRO 3."""

    compiles = recomputes = False

    def __init__(
        self, config: ModelConfig, group: Group, backend: Backend, place: str, sublayers: list[str], depth: int
    ) -> None:
        super().__init__()
        self.backend, self.pre_norm = backend, config.norm == "pre"
        self.dropouts = {name: Dropout(config.dropout, f"{place}.{name}", backend) for name in sublayers}
        # With this on each sublayer's last matrix, a stack adds as much variance at any depth.
        self.gain = (len(sublayers) * depth) ** -0.5 if config.init == "depth_scaled" else 1.0
        self.self_attention = SelfAttention(config, group, backend, f"{place}.self_attention", self.gain)
        self.feed_forward = FeedForward(config, group, backend, self.gain)
        self.norms = nn.ModuleDict({name: new_norm(config, backend) for name in sublayers})

    def forward(self, *arguments: Any, method: str = "compute") -> Any:
        """Every use of a layer comes through here, because ZeRO 3 gathers its weights around `forward`.

        Decoding, which has no gradient, names another `method`.
        """
        if not torch.is_grad_enabled():
            return getattr(self, method)(*arguments)
        run = _recomputed if self.recomputes else _computed
        return (self.backend.compiled(run) if self.compiles else run)(self, *arguments)

    def residual(self, name: str, x: Tensor, tokens: Tokens, sublayer: Callable[..., Tensor], *context: Any) -> Tensor:
        """`LayerNorm(x + Dropout(Sublayer(x)))`, or with pre-norm `x + Dropout(Sublayer(LayerNorm(x)))`."""
        norm = self.norms[name]
        y = sublayer(norm(x) if self.pre_norm else x, *context)
        x = self.dropouts[name](y, tokens, add_to=x)
        return x if self.pre_norm else norm(x)


def _computed(layer: Any, *arguments: Any) -> Tensor:
    return layer.compute(*arguments)


def _recomputed(layer: Any, *arguments: Any) -> Tensor:
    """It is compiled with its checkpoint, so that the backward pass is one graph and never traces the layer again."""
    return checkpoint(layer.compute, *arguments, use_reentrant=False, preserve_rng_state=False)


class EncoderLayer(Layer):
    def __init__(self, config: ModelConfig, group: Group, backend: Backend, place: str) -> None:
        super().__init__(config, group, backend, place, ["self_attention", "feed_forward"], config.encoder_layers)

    def compute(self, x: Tensor, source: Tokens, spans: AttentionBackend) -> Tensor:
        x = self.residual("self_attention", x, source, self.self_attention, spans, source)
        return self.residual("feed_forward", x, source, self.feed_forward)


class DecoderLayer(Layer):
    """In a model with no encoder, it has no cross-attention."""

    def __init__(self, config: ModelConfig, group: Group, backend: Backend, place: str) -> None:
        self.has_memory = config.encoder_layers > 0
        sublayers = ["self_attention", "feed_forward"] + ["cross_attention"] * self.has_memory
        super().__init__(config, group, backend, place, sublayers, config.decoder_layers)
        if self.has_memory:
            self.cross_attention = CrossAttention(config, group, backend, f"{place}.cross_attention", self.gain)

    def compute(self, x: Tensor, memory: Tensor, target: Tokens, batch: Batch) -> Tensor:
        x = self.residual("self_attention", x, target, self.self_attention, batch.decoder_sdpa, target)
        if self.has_memory:
            x = self.residual("cross_attention", x, target, self.cross_attention, memory, batch.cross_sdpa, target)
        return self.residual("feed_forward", x, target, self.feed_forward)

    def remember(self, memory: Tensor, rows: Rows) -> tuple[Tensor, ...]:
        return self.cross_attention.remember(memory, rows)

    def step(self, x: Tensor, newest: Tokens, past: AttentionBackend, remembered: Sequence[Tensor]) -> Tensor:
        """`compute` for the newest token of each hypothesis."""
        x = self.residual("self_attention", x, newest, self.self_attention, past, newest)
        if self.has_memory:
            x = self.residual("cross_attention", x, newest, self.cross_attention.step, remembered)
        return self.residual("feed_forward", x, newest, self.feed_forward)
