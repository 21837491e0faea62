"""Llama, and what the language models that follow it have in common.

transformers rotates a head's feature i with feature i + d_k / 2, and here neighbours are rotated together. So the
features of queries and keys are reordered, which leaves their products as they are.
"""

import re
from typing import Any, ClassVar

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.bundle import DESCRIPTION, Bundle
from manyheads.errors import UserError
from manyheads.interop.families.base import Family, HfConfig, refusal
from manyheads.interop.hf_files import Tensors
from manyheads.interop.weights import Weights

LAYER = "model.layers.{0}"
ATTENTION_PARTS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
FEED_FORWARD_PARTS = ("gate", "up", "down")
_ROTATED = re.compile(r"\.self_attention\.(query|key)(_norm)?\.")
_LAYER_TYPES = {False: "full_attention", True: "sliding_attention"}


class Llama(Family):
    """Llama 1 to 3, a pre-norm decoder with rotary positions, grouped queries and a gated feed-forward."""

    model_types = {"llama": "Llama"}
    heads = {"CausalLM": "ForCausalLM"}
    settings: ClassVar[HfConfig] = {"encoder_layers": 0, "norm": "pre", "norm_type": "rms", "dropout": 0.0}
    settings |= {"bias": False, "scale_embeddings": False, "start_token": "eos"}
    keys = {
        "num_hidden_layers": "decoder_layers",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "d_k",
        "hidden_act": "activation",
        "rms_norm_eps": "norm_eps",
        "max_position_embeddings": "max_positions",
        "tie_word_embeddings": "tie_embeddings",
        "attention_bias": "attention_bias",
        "mlp_bias": "bias",
    }
    defaults: ClassVar[HfConfig] = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
    defaults |= {"tie_word_embeddings": False, "attention_bias": False, "mlp_bias": False, "rope_theta": 10000.0}
    activations = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}
    folded = {"start_token": ["bos"]}  # which its tokenizer says
    names = {
        "embeddings.shared": "model.embed_tokens",
        "embeddings.target": "model.embed_tokens",
        "embeddings.output": "lm_head",
        "decoder_norm": "model.norm",
        "*.#.norms.self_attention": f"{LAYER}.input_layernorm",
        "*.#.norms.feed_forward": f"{LAYER}.post_attention_layernorm",
        "*.#.self_attention.query_norm": f"{LAYER}.self_attn.q_norm",
        "*.#.self_attention.key_norm": f"{LAYER}.self_attn.k_norm",
        **{f"*.#.self_attention.{part}": f"{LAYER}.self_attn.{name}" for part, name in ATTENTION_PARTS.items()},
        **{f"*.#.feed_forward.{part}": f"{LAYER}.mlp.{part}_proj" for part in FEED_FORWARD_PARTS},
    }
    prefix = "model."
    derived = r"inv_freq$|^lm_head"
    specials = {}

    # Import

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        heads = hf_config.get("num_attention_heads") or 1
        sizes = {"num_key_value_heads": heads, "head_dim": hf_config.get("hidden_size", 0) // heads}
        values = super().model_from_hf(sizes | hf_config)
        if values.get("qk_norm") and values["norm_eps"] != 1e-6:  # our norms of queries and keys have no other
            raise refusal("rms_norm_eps", values["norm_eps"], [1e-6])
        rotary = self.rotary_from_hf(hf_config)
        positions = "rotary" if rotary == {"base": 10000} else {"name": "rotary", **rotary}
        return values | {"d_v": values["d_k"], "positions": positions, "window": self.window_from_hf(hf_config)}

    def rotary_from_hf(self, hf_config: HfConfig) -> HfConfig:
        """Return the settings of our rotary positions. transformers 4 has them under other keys than 5 does."""
        return rotary_settings(hf_config.get("rope_parameters") or hf_config.get("rope_scaling") or {}, hf_config)

    def sliding_layers(self, hf_config: HfConfig) -> list[bool]:
        """Return whether each layer has a sliding window, for a config that does not list its `layer_types`."""
        return [False] * hf_config["num_hidden_layers"]

    def window_from_hf(self, hf_config: HfConfig) -> Any:
        """Return `model.window`: the shortest list whose repeats give each layer's. Ours counts no query itself."""
        types = hf_config.get("layer_types") or [_LAYER_TYPES[slides] for slides in self.sliding_layers(hf_config)]
        if unknown := set(types) - set(_LAYER_TYPES.values()):
            raise refusal("layer_types", min(unknown), list(_LAYER_TYPES.values()))
        size = hf_config.get("sliding_window")
        windows = [size - 1 if size and kind == _LAYER_TYPES[True] else None for kind in types]
        period = next(length for length in range(1, len(windows) + 1) if windows[length:] == windows[:-length])
        return windows[:period] if period > 1 else windows[0]

    def completed(self, model: ModelSpec, tensors: Tensors) -> ModelSpec:
        """Refuse an output matrix that is said to be tied, and is stored with other values."""
        output = self.hf_name(model, "embeddings.output.weight")
        shared = self.hf_name(model, "embeddings.shared.weight")
        if model.tie_embeddings and output in tensors and not np.array_equal(tensors[output], tensors[shared]):
            raise UserError(f"has tie_word_embeddings=true, and its {output} is not its {shared}")
        return model

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        values = super().read(tensors, model, name)
        return _reordered(values, (2, model.key_size // 2)) if _ROTATED.search(name) else values

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        """Return the tokens that its tokenizer puts before a text, and whether it puts one after."""
        from tokenizers import Tokenizer

        encoding = Tokenizer.from_buffer(bundle.files[DESCRIPTION]).encode("a")
        before = encoding.tokens[: encoding.sequence_ids.index(0)]
        return {"before": (before, []), "source_has_end": encoding.sequence_ids[-1] is None}

    def with_tokenizer(self, model: ModelSpec, bundle: Bundle) -> ModelSpec:
        """Start each text with the start token if its tokenizer does. Otherwise the end token only parts documents."""
        conventions = bundle.conventions
        has_start = conventions.before[0][:1] == [conventions.specials.get("bos")]
        return model.model_copy(update={"start_token": "bos"}) if has_start else model

    # Export

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        return super().model_to_hf(model, head, ids) | self.rotary_to_hf(model) | self.window_to_hf(model)

    def rotary_to_hf(self, model: ModelSpec) -> HfConfig:
        """Return the keys for its rotary positions, in the older form, which more programs read."""
        settings = model.positions.settings if model.positions.name == "rotary" else None
        if not settings:
            return {}
        scaling: HfConfig | None = None
        if settings.trained_length:
            scaling = {"rope_type": "llama3", "factor": settings.factor}
            scaling |= dict(zip(("low_freq_factor", "high_freq_factor"), settings.turns, strict=True))
            scaling["original_max_position_embeddings"] = settings.trained_length
        elif settings.factor != 1:
            scaling = {"rope_type": "linear", "factor": settings.factor}
        return {"rope_theta": settings.base, "rope_scaling": scaling}

    def window_to_hf(self, model: ModelSpec) -> HfConfig:
        """Return the keys for its sliding windows. Llama has none."""
        return {}

    def written(self, weights: Weights, name: str) -> np.ndarray:
        values = super().written(weights, name)
        return _reordered(values, (weights.model.key_size // 2, 2)) if _ROTATED.search(name) else values

    def hf_factors(self, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        factors = {}
        for (module, (a, b)), name in zip(super().hf_factors(weights).items(), weights.factors(), strict=True):
            factors[module] = a, _reordered(b, (weights.model.key_size // 2, 2)) if _ROTATED.search(f"{name}.") else b
        return factors


def rotary_settings(parameters: HfConfig, hf_config: HfConfig) -> HfConfig:
    """Return the settings of our rotary positions for one set of transformers' parameters, or refuse their kind."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    share = parameters.get("partial_rotary_factor", hf_config.get("partial_rotary_factor", 1))
    if kind not in ("default", "linear", "llama3"):
        raise refusal("rope_type", kind, ["default", "linear", "llama3"])
    if share != 1:
        raise refusal("partial_rotary_factor", share, [1])
    settings = {"base": parameters.get("rope_theta") or hf_config["rope_theta"]}
    if kind != "default":
        settings["factor"] = parameters.get("factor")
    if kind == "llama3":
        settings["turns"] = [parameters.get("low_freq_factor"), parameters.get("high_freq_factor")]
        settings["trained_length"] = parameters.get("original_max_position_embeddings", 0)
    return settings


def sliding_to_hf(model: ModelSpec) -> HfConfig:
    """Return `sliding_window` and `layer_types` for a model's decoder."""
    windows = [layer.window for layer in model.layers if layer.stack == "decoder"]
    widest = max(filter(None, windows), default=None)
    return {"sliding_window": widest and widest + 1, "layer_types": [_LAYER_TYPES[bool(each)] for each in windows]}


def without(keys: dict[str, str], *left_out: str) -> dict[str, str]:
    """Return a family's `keys` without those that another lacks."""
    return {hf_key: key for hf_key, key in keys.items() if hf_key not in left_out}


def _reordered(values: np.ndarray, head: tuple[int, int]) -> np.ndarray:
    """Return the values with each head's rows, seen as a matrix of the shape `head`, transposed."""
    return values.reshape(-1, *head, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
