"""Marian, which is OPUS-MT's family, and its pre-norm relatives Pegasus and Blenderbot."""

from collections.abc import Iterator

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.bart import BartLike
from manyheads.interop.weights import Weights
from manyheads.model.structure import SIDES


class Marian(BartLike):
    model_types = {"marian": "Marian"}
    heads = {"Seq2SeqLM": "MTModel"}
    takes_any = True
    settings = BartLike.settings | {"sinusoids": "marian"}
    fixed = {"share_encoder_decoder_embeddings": True}
    folded = dict.fromkeys(("bias", "attention_bias", "output_bias", "scale_attention")) | {"sinusoids": ["paper"]}

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """Their sinusoids are all the sines and then all the cosines, so every d_model axis is put in that order."""
        values, (*_, module, leaf) = super().written(weights, name), name.split(".")
        if module == "query" and not weights.model.scale_attention:
            values = values * weights.model.key_size**0.5
        if module not in ("shared", "query", "key", "value", "up"):  # it does not read the stream
            return values[_order(weights.model)]
        return values[:, _order(weights.model)] if leaf == "weight" else values


class Pegasus(Marian):
    model_types = {"pegasus": "Pegasus"}
    heads, fixed = BartLike.heads, {}
    settings = Marian.settings | {"norm": "pre"}

    def their_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        yield from super().their_tensors(weights)
        for stack in SIDES if weights.model.positions.name == "sinusoidal" else ():
            yield f"model.{stack}.embed_positions.weight", weights.positions(stack)[:, _order(weights.model)]


class Blenderbot(Pegasus):
    model_types = {"blenderbot": "Blenderbot"}
    settings = BartLike.settings | {"norm": "pre", "positions": "learned"}


def _order(model: ModelSpec) -> np.ndarray | slice:
    is_papers = (model.positions.name, model.sinusoids) == ("sinusoidal", "paper")
    return np.r_[0 : model.d_model : 2, 1 : model.d_model : 2] if is_papers else slice(None)
