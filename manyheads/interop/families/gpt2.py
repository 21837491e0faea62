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
    """GPT-2, a pre-norm decoder with learned positions."""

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
    prefix = "transformer."
    is_transposed = True
    aliases = {"transformer.wte.weight": ("lm_head.weight",)}
    derived = r"\.attn\.(masked_)?bias$"
    specials = {"eos": "<|endoftext|>"}

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        return super().model_from_hf(
            hf_config | {"n_inner": hf_config.get("n_inner") or 4 * hf_config.get("n_embd", 0)}
        )

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        """Transpose a layer's matrix, and take the queries', keys' or values' third of the fused one."""
        values = super().read(tensors, model, name)
        part = name.split(".")[-2]
        values = values.T if name.startswith("decoder.") else values
        return np.split(values, 3)[_FUSED.index(part)] if part in _FUSED else values

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        further = {"embd_pdrop": model.dropout, "attn_pdrop": model.attention_dropout, "bos_token_id": ids["eos"]}
        return super().model_to_hf(model, head, ids) | further

    def hf_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        """Leave out the empty tensors that `written` gives for keys and values."""
        return ((name, values) for name, values in super().hf_tensors(weights) if values.size)

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """Return the queries' tensor joined with the keys' and the values', and an empty one for each of those two."""
        if re.search(r"\.(key|value)\.", name):
            return np.zeros(0)
        if not name.startswith("decoder."):
            return weights[name]
        names = [name.replace("query", part) for part in _FUSED] if ".query." in name else [name]
        return np.concatenate([weights[part] for part in names]).T

    def hf_factors(self, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Join the pairs of each layer's queries, keys and values into one pair for their fused matrix.

        Its rank is the sum of their ranks, and each `b` has its own rows and columns in it.
        """
        by_module = super().hf_factors(weights)
        factors = weights.factors()
        width = weights.model.d_model
        for layer in range(weights.model.decoder_layers):
            a_rows = []
            b_columns = []
            for place, part in enumerate(_FUSED):
                if pair := factors.get(f"decoder.{layer}.self_attention.{part}"):
                    a, b = pair
                    a_rows.append(a)
                    b_columns.append(np.pad(b, ((place * width, (2 - place) * width), (0, 0))))
            if a_rows:
                by_module[f"transformer.h.{layer}.attn.c_attn"] = (np.vstack(a_rows), np.hstack(b_columns))
        return by_module
