"""A custom attention: the paper's, with a learned sigmoid gate on its output.

manyheads run quickstart model.attention=examples.gated_attention:GatedAttention model.attention.gate_bias=1
"""

from collections.abc import Callable

from pydantic import Field
from torch import Tensor, nn

import manyheads


class GatedAttention(manyheads.MultiHeadAttention):
    class Settings(manyheads.Settings):
        gate_bias: float = 2.0  # the gate starts nearly open
        gate_dropout: float = Field(0.1, ge=0, lt=1)

    def __init__(self, site: manyheads.Site, settings: Settings) -> None:
        super().__init__(site, settings)
        # Ordinary torch modules keep their own initialisation. Each tensor rank has a whole copy of them.
        self.gate = nn.Linear(site.config.d_model, site.config.d_model)
        self.dropout = nn.Dropout(settings.gate_dropout)
        nn.init.constant_(self.gate.bias, settings.gate_bias)

    def forward(self, x: Tensor, tokens: manyheads.Tokens, sdpa: Callable) -> Tensor:
        """[tokens, d_model] -> the same"""
        gate = self.gate(self.dropout(x)).sigmoid()
        tokens.log("gate", gate.mean(1))  # in TensorBoard as gate/encoder.00 and so on
        return gate * super().forward(x, tokens, sdpa)
