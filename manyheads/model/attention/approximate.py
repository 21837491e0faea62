"""What the attentions that never form all the scores have in common."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.backends.noise import noise_key
from manyheads.config.model import ModelConfig
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Site


def check_scores_are_not_needed(model: ModelConfig) -> None:
    """Refuse the keys that act on the score of each pair of tokens."""
    acts_on_scores = {
        f"positions={model.positions}": model.positions.cls.acts_on == "scores",
        "window": model.has_windows,
        "attention_cap": bool(model.attention_cap),
        "attention_dropout": model.attention_dropout > 0,
    }
    for key, is_set in acts_on_scores.items():
        if is_set:
            raise UserError(f"model.attention={model.attention} has no score for each pair, so it takes no model.{key}")


class Draws:
    """A layer's random array, such as its hashes' rotations, which with `redraws` is drawn anew in each step.

    It is the same for all heads, ranks and micro-batches. Outside training it never changes.
    """

    def __init__(self, site: Site, draw: Callable[[np.random.Generator], np.ndarray], redraws: bool = True) -> None:
        self._site = site
        self._draw = draw
        self._redraws = redraws
        self._latest: dict[int, Tensor] = {}

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return the array of the step that these tokens belong to, in fp32 on their device."""
        noise = tokens.noise if self._redraws else None
        name = self._site.name
        key = noise_key(name, noise.seed, noise.step) if noise else noise_key(name)
        if key not in self._latest:
            values = self._draw(np.random.default_rng(key)).astype(np.float32)
            self._latest = {key: to_device(values, tokens.ids.device)}
        return self._latest[key]
