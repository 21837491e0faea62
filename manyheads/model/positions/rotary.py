"""Rotary positions (Su et al., 2021)."""

from typing import Any

from torch import Tensor

from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.model.positions.base import Distances, Positions, PositionSite
from manyheads.model.positions.sinusoidal import Sinusoids


class Rotary(Positions, captures=True):
    """Has self-attention rotate each pair of a query's and a key's features by an angle that grows with its place."""

    acts_on = "queries_and_keys"

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.sinusoids = Sinusoids(site.config.max_positions, site.config.key_size)

    @classmethod
    def check(cls, config: Config) -> None:
        size = config.model.key_size
        if size % 2:
            raise UserError(f"model.positions=rotary turns pairs of features, so model.d_k={size} must be even")

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        return self.sinusoids(tokens.positions)
