"""Marian for post-norm, and its pre-norm relatives Pegasus and Blenderbot. They can be exported, but not imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from manyheads.config.schema import ModelConfig
from manyheads.interop.families.base import PAPERS_LAYERS, Family
from manyheads.interop.weights import Weights
from manyheads.model.structure import SIDES

_SUBLAYERS = {"self_attention": "self_attn", "cross_attention": "encoder_attn", "feed_forward": "final"}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}


class Marian(Family):
    def their_name(self, model: ModelConfig, name: str) -> str:
        match name.split("."):
            case [stack, layer, "norms", kind, leaf]:
                return f"model.{stack}.layers.{layer}.{_SUBLAYERS[kind]}_layer_norm.{leaf}"
            case [stack, layer, "feed_forward", part, leaf]:
                return f"model.{stack}.layers.{layer}.{'fc1' if part == 'up' else 'fc2'}.{leaf}"
            case [stack, layer, kind, part, leaf]:
                return f"model.{stack}.layers.{layer}.{_SUBLAYERS[kind]}.{_PROJECTIONS[part]}.{leaf}"
            case [norm, leaf]:
                return f"model.{norm.removesuffix('_norm')}.layer_norm.{leaf}"
        return "model.shared.weight"

    def requirements(self, model: ModelConfig) -> dict[str, list]:
        head_size = model.d_model / model.heads
        return {
            "positions": ["sinusoidal", "learned"] if model.norm == "pre" else ["sinusoidal"],
            "activation": ["relu", "gelu", "swish"],
            "norm_type": ["layer"],
            **PAPERS_LAYERS,
            "tie_embeddings": [True],
            "scale_output": [False],
            **{key: [int(head_size) if head_size.is_integer() else "d_model / heads"] for key in ("d_k", "d_v")},
        }

    def their_config(self, model: ModelConfig) -> dict[str, Any]:
        family = "Marian" if model.norm == "post" else "Pegasus" if model.positions == "sinusoidal" else "Blenderbot"
        config = {
            "model_type": family.lower(),
            "architectures": ["MarianMTModel" if family == "Marian" else f"{family}ForConditionalGeneration"],
            "d_model": model.d_model,
            "activation_function": model.activation,
            "max_position_embeddings": model.max_positions,
            "scale_embedding": model.scale_embeddings,
            "dropout": model.dropout,
            "attention_dropout": model.attention_dropout,
            "forced_eos_token_id": None,
        }
        for stack in SIDES:
            sizes = {"layers": getattr(model, f"{stack}_layers"), "attention_heads": model.heads, "ffn_dim": model.d_ff}
            config |= {f"{stack}_{key}": value for key, value in sizes.items()}
        return config

    def their_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        """Their sinusoids are all the sines and then all the cosines, so every d_model axis is put in that order."""
        model = weights.model
        order = np.r_[0 : model.d_model : 2, 1 : model.d_model : 2]
        yield "model.shared.weight", (embedding := weights.matrix("source"))[:, order]
        yield "final_logits_bias", np.zeros((1, len(embedding)), np.float32)
        for stack in SIDES if model.norm == "pre" else ():
            yield f"model.{stack}.embed_positions.weight", weights.positions(stack)[:, order]
        for name in weights.names:
            if name.startswith(("encoder", "decoder")) and name.endswith(".weight"):
                module = name.removesuffix(".weight")
                weight, bias = weights[name], weights.bias(module)
                reads_the_stream = module.endswith(("query", "key", "value", "up"))
                yield self.their_name(model, name), weight[:, order] if reads_the_stream else weight[order]
                yield self.their_name(model, f"{module}.bias"), bias if reads_the_stream else bias[order]
