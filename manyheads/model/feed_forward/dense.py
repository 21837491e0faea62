"""The paper's feed-forward sublayer (section 3.3)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from manyheads.backends.generic import GATES, Backend
from manyheads.model.batch import Tokens
from manyheads.model.feed_forward.base import FeedForward
from manyheads.model.sublayer import Site, has_hooks
from manyheads.parallel.parameters import xavier


class Dense(FeedForward, compiles=True, takes_shards=True, captures=True, tokenwise=True):
    """Two linear layers with an activation between them: [tokens, d_model] -> [tokens, d_ff] -> [tokens, d_model].

    With a gate, each unit's gate and value are neighbours, so that a tensor split keeps them together.
    """

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        config = site.config
        parts = {"gate": 1, "up": 1} if config.is_gated else {"up": 1}
        init = xavier(config.d_model, config.d_ff)
        self.up = site.column_parallel(config.d_model, len(parts) * config.d_ff, config.bias, init)
        self.down = site.row_parallel(config.d_ff, config.d_model, config.bias)
        self.up.parts = parts
        self.activation = config.activation
        self.is_gated = config.is_gated

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        return self.down(activated(self.up(x), self.activation, self.site.backend, self.up))


def activated(hidden: Tensor, activation: str, backend: Backend, source: nn.Module) -> Tensor:
    """Apply the named activation to `hidden`, which the module `source` has computed.

    A gated one halves the last axis. ReLU works in place, unless `source` has a hook.
    """
    if activation in GATES:
        return backend.gated(hidden, activation)
    if activation == "relu":
        return F.relu(hidden, inplace=not has_hooks(source))  # a hook may keep what it saw
    if activation == "swish":
        return F.silu(hidden)
    return F.gelu(hidden, approximate="tanh" if activation == "gelu_tanh" else "none")
