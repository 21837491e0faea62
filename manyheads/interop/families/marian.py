"""Marian, which is OPUS-MT's family, and its pre-norm relatives Pegasus and Blenderbot."""

from collections.abc import Iterator

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.bart import BartLike
from manyheads.interop.weights import Weights
from manyheads.model.structure import SIDES


class Marian(BartLike):
    """Marian, a post-norm model with sinusoidal positions. The paper's model is exported as one."""

    model_types = {"marian": "Marian"}
    heads = {"Seq2SeqLM": "MTModel"}
    takes_any = True
    settings = BartLike.settings | {"sinusoids": "marian"}
    fixed = {"share_encoder_decoder_embeddings": True}
    folded = dict.fromkeys(("bias", "attention_bias", "output_bias", "scale_attention")) | {"sinusoids": ["paper"]}

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """Put every d_model axis in the order of Marian's sinusoids: all the sines, and then all the cosines.

        Marian always scales its attention, so the queries of a model that does not are scaled up to cancel that.
        """
        values = super().written(weights, name)
        *_, module, leaf = name.split(".")
        if module == "query" and not weights.model.scale_attention:
            values = values * weights.model.key_size**0.5
        if module not in ("shared", "query", "key", "value", "up"):  # it does not read the stream
            return values[_order(weights.model)]
        return values[:, _order(weights.model)] if leaf == "weight" else values


class Pegasus(Marian):
    """Pegasus, which is Marian with pre-norm, and stores its sinusoids."""

    model_types = {"pegasus": "Pegasus"}
    heads = BartLike.heads
    fixed = {}
    settings = Marian.settings | {"norm": "pre"}

    def hf_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        yield from super().hf_tensors(weights)
        if weights.model.positions.name == "sinusoidal":
            for stack in SIDES:
                yield f"model.{stack}.embed_positions.weight", weights.positions(stack)[:, _order(weights.model)]


class Blenderbot(Pegasus):
    """Blenderbot, which is Pegasus with learned positions."""

    model_types = {"blenderbot": "Blenderbot"}
    settings = BartLike.settings | {"norm": "pre", "positions": "learned"}


def _order(model: ModelSpec) -> np.ndarray | slice:
    """Return the index that puts a model's features in Marian's order. Only the paper's sinusoids need reordering."""
    is_papers = (model.positions.name, model.sinusoids) == ("sinusoidal", "paper")
    return np.r_[0 : model.d_model : 2, 1 : model.d_model : 2] if is_papers else slice(None)
