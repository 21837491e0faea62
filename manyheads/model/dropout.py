"""Dropout (section 5.4), whose masks are the same on any layout: see `backends/noise.py`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from manyheads.backends.generic import Backend
from manyheads.backends.noise import Noise, NoiseSite, noise_key
from manyheads.model.batch import Tokens


class Dropout:
    """Dropout at one place in the model. The name of the `place` tells its masks from those of other places."""

    def __init__(self, rate: float, place: str, backend: Backend) -> None:
        self.rate = rate
        self.place = NoiseSite(place)
        self.backend = backend

    def __call__(self, x: Tensor, noise: Noise | None, add_to: Tensor | None = None) -> Tensor:
        """Return `x` [tokens, features] after dropout, plus `add_to` if given. Without `noise`, nothing is dropped."""
        if not self.rate or noise is None:
            return x if add_to is None else add_to + x
        return self.backend.dropout(x, self.rate, noise, self.place, add_to)


class RepeatableRandomness(TorchFunctionMode):
    """A context in which ordinary torch code draws repeatable random numbers.

    Its dropout over tokens becomes ours, and so is the same on any layout. Its other draws are seeded, so that they
    agree between tensor ranks, in a recomputation and after a resume.
    """

    def __init__(self, place: str, tokens: Tokens, noise: Noise, backend: Backend) -> None:
        super().__init__()
        self._place = place
        self._tokens = tokens
        self._backend = backend
        self._calls = 0
        backend.seed_generator(noise_key(noise.seed, noise.step, noise.offset, place))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is not F.dropout or not options["training"] or arguments[0].shape[:1] != self._tokens.ids.shape:
            return function(*arguments, **options or {})
        x = arguments[0]
        self._calls += 1
        dropout = Dropout(options["p"], f"{self._place}.dropout.{self._calls}", self._backend)
        dropped = dropout(x.reshape(len(x), -1).contiguous(), self._tokens.noise).view(x.shape)
        return x.copy_(dropped) if options["inplace"] else dropped
