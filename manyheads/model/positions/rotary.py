"""Rotary positions (Su et al., 2021), with the longer waves that language models give them."""

import math
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from manyheads.config.schema import Config
from manyheads.config.section import Count, Section
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.model.positions.base import Distances, Positions, PositionSite
from manyheads.model.positions.sinusoidal import Sinusoids

_Base = Annotated[float, Field(gt=1)]


class Rotary(Positions, captures=True):
    """An encoding that rotates each pair of a query's and a key's features by an angle that grows with its place."""

    acts_on = "queries_and_keys"

    class Settings(Section):
        """The lengths of the waves."""

        base: _Base = 10000.0  # the longest wave is about 2 pi times this
        factor: PositiveFloat = 1.0  # by which the waves are stretched
        # As in Llama 3: a wave that fits `turns[1]` times into the trained length is not stretched, one that fits
        # less than `turns[0]` times is wholly, and those between are in part.
        trained_length: Count | None = None
        turns: tuple[PositiveFloat, PositiveFloat] = (1.0, 4.0)
        window_base: _Base | None = None  # for the layers with a window, whose waves are then not stretched

        @model_validator(mode="after")
        def _turns_rise(self) -> Self:
            if self.turns[0] >= self.turns[1]:
                raise ValueError(f"model.positions.turns={list(self.turns)} must be a lower and a higher number")
            return self

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__(site, settings)
        settings = settings or self.Settings()
        places = site.config.max_positions
        size = site.config.key_size
        self.sinusoids = Sinusoids(places, size, base=settings.base, stretches=_stretches(settings, size))
        self.in_windows = Sinusoids(places, size, base=settings.window_base) if settings.window_base else self.sinusoids

    @classmethod
    def check(cls, config: Config) -> None:
        size = config.model.key_size
        if size % 2:
            raise UserError(f"model.positions=rotary turns pairs of features, so model.d_k={size} must be even")

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        return (self.in_windows if tokens.window else self.sinusoids)(tokens.positions)


def _stretches(settings: Rotary.Settings, size: int) -> np.ndarray | float:
    """Return the factor by which each feature's wave is longer than its base alone would make it."""
    if not settings.trained_length:
        return settings.factor
    wavelengths = 2 * math.pi * settings.base ** (np.arange(size) // 2 * 2 / size)
    unstretched = np.interp(settings.trained_length / wavelengths, settings.turns, (0, 1))
    return 1 / (unstretched + (1 - unstretched) / settings.factor)
