"""The paper's positional encoding (section 3.5)."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.model.positions.base import Distances, Positions, PositionSite


class Sinusoids:
    """A table of sines and cosines. The paper has the sines on even features and the cosines on odd ones.

    Marian has all the sines first. So has fairseq, which counts from 2, and whose longest wave is the paper's limit.
    """

    def __init__(
        self, places: int, size: int, layout: str = "paper", base: float = 10000, stretches: np.ndarray | float = 1.0
    ) -> None:
        self._base = base
        self._stretches = stretches  # of each feature's wave
        self._places = places
        self._size = size
        self._layout = layout

    @cached_property
    def table(self) -> Tensor:
        """The values [places, size]. They are no buffer, which would take the type of the weights."""
        size = self._size
        first = 2 if self._layout == "fairseq" else 0
        features = np.arange(size) if self._layout == "paper" else np.r_[0:size:2, 1:size:2]
        periods = self._stretches * self._base ** (features // 2 * 2 / (size - first))
        angles = np.arange(first, first + self._places)[:, None] / periods
        return torch.from_numpy(np.where(features % 2 == 0, np.sin(angles), np.cos(angles))).float()

    def __call__(self, places: Tensor) -> Tensor:
        """Return the rows of these places, in fp32: [tokens] -> [tokens, size]."""
        if self.table.device != places.device:  # it is made on the host, wherever the parameters are
            self.table = self.table.to(places.device)
        return F.embedding(places, self.table)


class Sinusoidal(Positions, captures=True):
    """An encoding that adds fixed sinusoids of each token's place to its embedding."""

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.sinusoids = Sinusoids(site.config.max_positions, site.config.d_model, site.config.sinusoids)

    @classmethod
    def check(cls, config: Config) -> None:
        model = config.model
        if model.sinusoids == "fairseq" and (model.d_model % 2 or model.d_model < 4):
            raise UserError("model.sinusoids=fairseq needs an even model.d_model of 4 or more")

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        return self.sinusoids(tokens.positions)
