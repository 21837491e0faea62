"""Mistral."""

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.base import HfConfig
from manyheads.interop.families.llama import Llama, sliding_to_hf, without


class Mistral(Llama):
    """Mistral, a Llama whose layers may all have one sliding window."""

    model_types = {"mistral": "Mistral"}
    keys = without(Llama.keys, "attention_bias", "mlp_bias")
    defaults = Llama.defaults | {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    may_be_null = ("sliding_window",)

    def sliding_layers(self, hf_config: HfConfig) -> list[bool]:
        return [True] * hf_config["num_hidden_layers"]

    def window_to_hf(self, model: ModelSpec) -> HfConfig:
        return {"sliding_window": sliding_to_hf(model)["sliding_window"]}
