"""What the attentions that never form all the scores have in common."""

import numpy as np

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


def generator(site: Site, tokens: Tokens, redraws: bool = True) -> np.random.Generator:
    """A layer's draws are the same for all heads, ranks and micro-batches. Outside training they never change."""
    noise = tokens.noise if redraws else None
    return np.random.default_rng(noise_key(site.name, *((noise.seed, noise.step) if noise else ())))
