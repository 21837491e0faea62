"""Qwen 2, 2.5 and 3, without experts."""

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.base import HfConfig
from manyheads.interop.families.llama import Llama, sliding_to_hf, without


class Qwen2(Llama):
    """Qwen 2 and 2.5, a Llama with biases on its queries, keys and values, and perhaps windows in its upper layers."""

    model_types = {"qwen2": "Qwen2"}
    settings = Llama.settings | {"attention_bias": "qkv"}
    keys = without(Llama.keys, "attention_bias", "mlp_bias")
    defaults = Llama.defaults | {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
    may_be_null = ("sliding_window",)

    def sliding_layers(self, hf_config: HfConfig) -> list[bool]:
        slides = bool(hf_config.get("use_sliding_window"))
        return [slides and n >= hf_config["max_window_layers"] for n in range(hf_config["num_hidden_layers"])]

    def window_to_hf(self, model: ModelSpec) -> HfConfig:
        return sliding_to_hf(model) | {"use_sliding_window": model.has_windows}


class Qwen3(Qwen2):
    """Qwen 3, which normalises its queries and keys in place of those biases."""

    model_types = {"qwen3": "Qwen3"}
    settings = Llama.settings | {"qk_norm": "self"}
    keys = without(Llama.keys, "mlp_bias")
    defaults = Qwen2.defaults | {"head_dim": 128}
