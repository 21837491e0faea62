"""What the attentions that never form all the scores have in common."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.backends.noise import noise_key
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.model.sublayer import Site


def check_scores_are_not_needed(site: Site) -> None:
    config = site.config
    needs = {"positions=relative": config.positions == "relative", "window": config.window}
    for key, is_set in (needs | {"attention_dropout": config.attention_dropout}).items():
        if is_set:
            raise UserError(
                f"model.attention={config.attention} has no score for each pair, so it takes no model.{key}"
            )


class Draws:
    """A layer's are the same for all heads, ranks and micro-batches. Outside training they never change."""

    def __init__(self, site: Site, draw: Callable[[np.random.Generator], np.ndarray], redraws: bool = True) -> None:
        self._site, self._draw, self._redraws = site, draw, redraws
        self._latest: dict[int, Tensor] = {}

    def __call__(self, tokens: Tokens) -> Tensor:
        noise = tokens.noise if self._redraws else None
        if (key := noise_key(self._site.name, *((noise.seed, noise.step) if noise else ()))) not in self._latest:
            values = self._draw(np.random.default_rng(key)).astype(np.float32)
            self._latest = {key: to_device(values, tokens.ids.device)}
        return self._latest[key]
