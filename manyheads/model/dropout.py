"""Residual dropout (section 5.4), whose masks are the same on any layout: see `backends/noise.py`."""

from torch import Tensor

from manyheads.backends.generic import Backend
from manyheads.backends.noise import Place
from manyheads.model.batch import Tokens


class Dropout:
    def __init__(self, rate: float, place: str, backend: Backend) -> None:
        self.rate, self.place, self.backend = rate, Place(place), backend

    def __call__(self, x: Tensor, tokens: Tokens, add_to: Tensor | None = None) -> Tensor:
        """[tokens, features] -> the same, plus `add_to` if given."""
        if not self.rate or tokens.noise is None:
            return x if add_to is None else add_to + x
        return self.backend.dropout(x, self.rate, tokens.noise, self.place, add_to)
