"""`manyheads adapt`: an encoder-decoder whose two stacks both start from a language model, as T5Gemma's did."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from manyheads.checkpoint.model_folder import ModelCard, ModelFolder
from manyheads.checkpoint.tensors import WEIGHTS, write_index, write_tensor_shards
from manyheads.config.decode import DecodeConfig
from manyheads.config.reading import validate
from manyheads.config.resolved import ModelSpec
from manyheads.errors import UserError
from manyheads.files import new_folder
from manyheads.interop.families.t5gemma import widened
from manyheads.interop.weights import Weights, fused, hf_order
from manyheads.model.description import describe

_Layers = dict[str, list[int]]  # by stack, the language model's layer that each of its own starts from


def adapt(model: Path, encoder_layers: int | None, decoder_layers: int | None, output: Path) -> str:
    """Write the encoder-decoder to `output`, and return what to tell the user."""
    folder = ModelFolder.find(model)
    old = folder.card.model
    if old.encoder_layers or old.labels:
        raise UserError(f"{folder.path} is not a decoder alone, which is what both stacks start from")
    if old.experts or old.reversible or old.attention.name != "multi_head":
        raise UserError("a model with experts, reversible layers or another attention cannot be adapted")
    layers = {"encoder": _evenly(old, encoder_layers, "encoder"), "decoder": _evenly(old, decoder_layers, "decoder")}
    new = _as_encoder_decoder(old, layers)
    description = describe(new, folder.card.vocab_size)
    with new_folder(output) as written:
        folder.weights.verify()
        shards = fused(description, partial(_copied, Weights(folder), layers), hf_order(folder.tokenizer()))
        write_index(written, WEIGHTS, [write_tensor_shards(written, WEIGHTS, 0, shards)])
        kept = folder.card.model_dump(
            include={"tokenizer", "vocab_size", "tokenizer_sha256", "source_lang", "target_lang"}
        )
        card = ModelCard(**kept, model=new, decode=DecodeConfig(), precision=folder.precision, steps=[], trained_to=0)
        card.write_with_tokenizer(written, folder.tokenizer_file.read_bytes())
    numbers = ", ".join(map(str, layers["decoder"]))
    return (
        f"{output} has {description.parameter_count():,} parameters: {new.encoder_layers} encoder layers, and a "
        f"decoder of the layers {numbers}. It does not translate until it is fine-tuned"
    )


def _evenly(model: ModelSpec, count: int | None, stack: str) -> list[int]:
    """Return the numbers of `count` layers at even distances, from the first to the last. By default, of all."""
    depth = model.decoder_layers
    if count and count > depth:
        raise UserError(f"--{stack}-layers {count} is more than the model's {depth}")
    return np.linspace(0, depth - 1, count or depth).round().astype(int).tolist()


def _as_encoder_decoder(model: ModelSpec, layers: _Layers) -> ModelSpec:
    """Return the spec of the two stacks, in which each layer keeps the window that it was trained with."""
    windows = {stack: [model.layers[number].window for number in numbers] for stack, numbers in layers.items()}
    changes: dict[str, Any] = {
        "encoder_layers": len(layers["encoder"]),
        "decoder_layers": len(layers["decoder"]),
        "tie_embeddings": True if model.tie_embeddings else "inputs",
        "qk_norm": "self" if model.qk_norm else False,
        "origin": None,
    }
    if model.has_windows:
        changes |= {"window": windows["decoder"], "encoder_window": windows["encoder"]}
    if model.origin == "gemma2":  # then it is a T5Gemma, and can be exported as one
        changes |= {"origin": "t5gemma", "tie_embeddings": "target" if model.tie_embeddings else False}
        changes["encoder_window"] = widened(changes.get("encoder_window"), 1)
    return validate(ModelSpec, model.model_dump() | changes, "the encoder-decoder")


def _copied(weights: Weights, layers: _Layers, name: str) -> np.ndarray:
    """Return the language model's tensor that the tensor `name` starts as. Cross-attention starts as self-attention."""
    first, second, *rest = name.split(".")
    if first == "embeddings":
        role = "output" if second == "output" or rest == ["bias"] else "target"
        return weights[".".join([first, weights.model.matrix_of(role), *rest])]
    if first in layers:
        within = ".".join(rest).replace("cross_attention", "self_attention")
        return weights[f"decoder.{layers[first][int(second)]}.{within}"]
    return weights[name.replace("source", "target").replace("encoder", "decoder")]
