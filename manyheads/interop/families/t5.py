"""T5 and mT5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.base import BOS, EOS, PAD
from manyheads.errors import UserError
from manyheads.interop.families.base import PAPERS_LAYERS, Family
from manyheads.interop.families.t5_tokenizer import t5_tokenizer
from manyheads.interop.weights import Weights
from manyheads.model.positions import RELATIVE_BUCKETS, RELATIVE_REACH
from manyheads.model.structure import SIDES, sublayers

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "gated-gelu": "geglu", "gated-silu": "swiglu"}
MODULES = {"self_attention": "SelfAttention", "cross_attention": "EncDecAttention", "feed_forward": "DenseReluDense"}
FIXED = {
    "relative_attention_num_buckets": RELATIVE_BUCKETS,
    "relative_attention_max_distance": RELATIVE_REACH,
    "layer_norm_epsilon": 1e-6,
}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o", "gate": "wi_0", "up": "wi", "down": "wo"}
_OUTSIDE_LAYERS = {
    "embeddings.shared.weight": "shared.weight",
    "embeddings.output.weight": "lm_head.weight",
    **{f"{stack}_norm.weight": f"{stack}.final_layer_norm.weight" for stack in SIDES},
    **{
        f"positions.{side}.weight": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        for stack, side in SIDES.items()
    },
}


class T5(Family):
    model_types = ("t5", "mt5")

    def their_name(self, model: ModelConfig, name: str) -> str:
        if name in _OUTSIDE_LAYERS:
            return _OUTSIDE_LAYERS[name]
        stack, layer, kind, part, _ = name.split(".")
        if kind == "norms":
            return f"{stack}.block.{layer}.layer.{sublayers(model, stack).index(part)}.layer_norm.weight"
        theirs = "wi_1" if part == "up" and model.is_gated else _PROJECTIONS[part]
        return f"{stack}.block.{layer}.layer.{sublayers(model, stack).index(kind)}.{MODULES[kind]}.{theirs}.weight"

    def requirements(self, model: ModelConfig) -> dict[str, list]:
        own: dict[str, list] = {"positions": ["relative"], "norm": ["pre"], "norm_type": ["rms"], "bias": [False]}
        return own | {"tie_embeddings": [True, "inputs"], **PAPERS_LAYERS, "d_v": [model.key_size]}

    def their_config(self, model: ModelConfig) -> dict[str, Any]:
        return {
            "model_type": "t5",
            "architectures": ["T5ForConditionalGeneration"],
            "num_layers": model.encoder_layers,
            "num_decoder_layers": model.decoder_layers,
            "d_model": model.d_model,
            "d_ff": model.d_ff,
            "num_heads": model.heads,
            "d_kv": model.key_size,
            "dropout_rate": model.dropout,
            "feed_forward_proj": next(theirs for theirs, ours in ACTIVATIONS.items() if ours == model.activation),
            "tie_word_embeddings": _is_tied(model),  # which also says that the output is scaled
            **FIXED,
        }

    def their_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        """T5 scales neither its embeddings nor its attention, so the factors go into the weights."""
        model = weights.model
        yield "shared.weight", weights.matrix("source") * weights.input_scale
        if not _is_tied(model):
            yield "lm_head.weight", weights.matrix("output") * weights.output_scale
        for name in (name for name in weights.names if not name.startswith("embeddings.")):
            yield self.their_name(model, name), weights[name] * (model.key_size**-0.5 if ".query." in name else 1)

    def check(self, theirs: dict[str, Any], origin: str) -> None:
        for key, value in FIXED.items():
            if theirs.get(key, value) != value:
                raise UserError(f"{origin} has {key}={theirs[key]}, and only {value} can be imported")
        if theirs.get("feed_forward_proj", "relu") not in ACTIVATIONS:
            raise UserError(f"{origin} has feed_forward_proj={theirs['feed_forward_proj']}, which cannot be imported")

    def our_config(self, theirs: dict[str, Any], tensors: Any) -> dict[str, Any]:
        # transformers 4 scales the output if it is tied. Version 5 says "tied" of all, and has a key for the scale.
        scale_output = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True))
        is_tied = "lm_head.weight" not in tensors or np.array_equal(tensors["lm_head.weight"], tensors["shared.weight"])
        return {
            "encoder_layers": theirs.get("num_layers"),
            "decoder_layers": theirs.get("num_decoder_layers") or theirs.get("num_layers"),
            "d_model": theirs.get("d_model"),
            "d_ff": theirs.get("d_ff"),
            "heads": theirs.get("num_heads"),
            "d_k": theirs.get("d_kv"),
            "d_v": theirs.get("d_kv"),
            "dropout": theirs.get("dropout_rate", 0.1),
            "norm": "pre",
            "norm_type": "rms",
            "activation": ACTIVATIONS[theirs.get("feed_forward_proj", "relu")],
            "bias": False,
            "positions": "relative",
            "tie_embeddings": is_tied or "inputs",
            "scale_embeddings": False,
            "scale_attention": False,
            "scale_output": scale_output and theirs["model_type"] == "t5",
        }

    def our_tokenizer(self, source: Path, theirs: dict[str, Any], tensors: Any, output: Path) -> list[Any]:
        rows = t5_tokenizer(source, len(tensors["shared.weight"]), output)
        if rows[EOS] != theirs.get("eos_token_id", 1):
            raise UserError(f"{source}: the tokenizer's end token is not the config's eos_token_id")
        if rows[BOS] is None:  # T5 starts from its padding token
            rows[BOS] = theirs.get("decoder_start_token_id") or rows[PAD]
        return rows


def _is_tied(model: ModelConfig) -> bool:
    return model.tie_embeddings is True and model.scale_output and not model.scale_embeddings
