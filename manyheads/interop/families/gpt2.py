"""GPT-2. Its matrices are [inputs, outputs], and its queries, keys and values lie side by side in one."""

import re
from collections.abc import Iterator

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.base import Family, HfConfig
from manyheads.interop.hf_files import Tensors
from manyheads.interop.weights import Weights

_LAYER = "transformer.h.{0}"
_FUSED = ("query", "key", "value")


class Gpt2(Family):
    model_types = {"gpt2": "GPT2"}
    heads = {"CausalLM": "LMHeadModel"}
    settings = {"encoder_layers": 0, "norm": "pre", "positions": "learned", "scale_embeddings": False}
    settings |= {"attention_bias": True, "start_token": "eos"}
    keys = {
        "n_layer": "decoder_layers",
        "n_embd": "d_model",
        "n_inner": "d_ff",
        "n_head": "heads",
        "activation_function": "activation",
        "resid_pdrop": "dropout",
        "layer_norm_epsilon": "norm_eps",
        "n_positions": "max_positions",
        "scale_attn_weights": "scale_attention",
    }
    defaults = {
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
    }
    fixed = {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    names = {
        "embeddings.shared": "transformer.wte",
        "positions.target": "transformer.wpe",
        "decoder_norm": "transformer.ln_f",
        "*.#.norms.self_attention": f"{_LAYER}.ln_1",
        **{f"*.#.self_attention.{part}": f"{_LAYER}.attn.c_attn" for part in _FUSED},
        "*.#.self_attention.out": f"{_LAYER}.attn.c_proj",
        "*.#.norms.feed_forward": f"{_LAYER}.ln_2",
        "*.#.feed_forward.up": f"{_LAYER}.mlp.c_fc",
        "*.#.feed_forward.down": f"{_LAYER}.mlp.c_proj",
    }
    prefix, is_transposed = "transformer.", True
    aliases = {"transformer.wte.weight": ("lm_head.weight",)}
    derived = r"\.attn\.(masked_)?bias$"
    specials = {"eos": "<|endoftext|>"}

    def our_config(self, theirs: HfConfig) -> HfConfig:
        return super().our_config(theirs | {"n_inner": theirs.get("n_inner") or 4 * theirs.get("n_embd", 0)})

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        values, part = super().read(tensors, model, name), name.split(".")[-2]
        values = values.T if name.startswith("decoder.") else values
        return np.split(values, 3)[_FUSED.index(part)] if part in _FUSED else values

    def their_config(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        own = {"embd_pdrop": model.dropout, "attn_pdrop": model.attention_dropout, "bos_token_id": ids["eos"]}
        return super().their_config(model, head, ids) | own

    def their_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, values) for name, values in super().their_tensors(weights) if values.size)

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """The queries bring the keys and the values."""
        if re.search(r"\.(key|value)\.", name):
            return np.zeros(0)
        parts = [weights[name.replace("query", part)] for part in (_FUSED if ".query." in name else ["query"])]
        return np.concatenate(parts).T if name.startswith("decoder.") else weights[name]

    def their_factors(self, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Three pairs make one of their ranks' sum, in which each `b` has its own rows and columns."""
        found, factors, width = super().their_factors(weights), weights.factors(), weights.model.d_model
        for layer in range(weights.model.decoder_layers):
            pairs = {
                n: pair
                for n, part in enumerate(_FUSED)
                if (pair := factors.get(f"decoder.{layer}.self_attention.{part}"))
            }
            if pairs:
                columns = [np.pad(b, ((n * width, (2 - n) * width), (0, 0))) for n, (_, b) in pairs.items()]
                found[f"transformer.h.{layer}.attn.c_attn"] = (
                    np.vstack([a for a, _ in pairs.values()]),
                    np.hstack(columns),
                )
        return found
