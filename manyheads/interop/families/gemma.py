"""Gemma 2, and the text model of Gemma 3."""

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.base import HfConfig, refusal
from manyheads.interop.families.llama import LAYER, Llama, rotary_settings, sliding_to_hf, without

_CAPS = {"attn_logit_softcapping": "attention_cap", "final_logit_softcapping": "logit_cap"}


class Gemma2(Llama):
    """Gemma 2, with a norm on either side of each sublayer, capped scores, and a window in every other layer."""

    model_types = {"gemma2": "Gemma2"}
    settings = Llama.settings | {"scale_embeddings": True, "output_norms": True, "zero_centred_norms": True}
    keys = without(Llama.keys, "hidden_act", "mlp_bias") | {"hidden_activation": "activation"}
    # A published config leaves out the sizes that have their defaults.
    defaults = Llama.defaults | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
    defaults |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    defaults |= {"max_position_embeddings": 8192, "sliding_window": 4096}
    defaults |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    may_be_null = ("sliding_window", *_CAPS)
    names = Llama.names | {
        "*.#.norms.self_attention_output": f"{LAYER}.post_attention_layernorm",
        "*.#.norms.feed_forward": f"{LAYER}.pre_feedforward_layernorm",
        "*.#.norms.feed_forward_output": f"{LAYER}.post_feedforward_layernorm",
    }
    specials = {"pad": "<pad>", "unk": "<unk>", "bos": "<bos>", "eos": "<eos>"}

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        if hf_config.get("use_bidirectional_attention"):
            raise refusal("use_bidirectional_attention", True, [False])
        values = super().model_from_hf(hf_config)
        scalar = hf_config["query_pre_attn_scalar"]
        values["attention_scalar"] = None if scalar == values["d_k"] else scalar
        return values | {key: hf_config.get(hf_key) for hf_key, key in _CAPS.items()}

    def sliding_layers(self, hf_config: HfConfig) -> list[bool]:
        return [number % 2 == 0 for number in range(hf_config["num_hidden_layers"])]

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        config = super().model_to_hf(model, head, ids)
        config["query_pre_attn_scalar"] = round(model.attention_scalar or model.key_size)
        return config | {hf_key: getattr(model, key) for hf_key, key in _CAPS.items()}

    def window_to_hf(self, model: ModelSpec) -> HfConfig:
        keys = sliding_to_hf(model)
        return keys | {"sliding_window": keys["sliding_window"] or model.max_positions}  # its masks need a number


class Gemma3(Gemma2):
    """Gemma 3, which normalises queries and keys in place of the caps. Its windows have shorter waves of their own.

    Of a model that also sees pictures, only the language model is taken.
    """

    model_types = {"gemma3_text": "Gemma3", "gemma3": "Gemma3"}
    settings = Gemma2.settings | {"qk_norm": "self"}
    defaults = Gemma2.defaults | dict.fromkeys(_CAPS) | {"max_position_embeddings": 131072}
    defaults |= {"rope_theta": 1e6, "rope_local_base_freq": 10000.0, "sliding_window_pattern": 6}
    fixed = {"attn_logit_softcapping": None}  # transformers would leave it unused
    derived = rf"{Gemma2.derived}|vision_tower|multi_modal_projector"
    rowless_tokens = ("<image_soft_token>",)

    def filled_in(self, hf_config: HfConfig) -> HfConfig:
        if hf_config["model_type"] == "gemma3":
            as_text = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
            hf_config = hf_config | (hf_config.get("text_config") or {}) | as_text
        return super().filled_in(hf_config)

    def sliding_layers(self, hf_config: HfConfig) -> list[bool]:
        period = hf_config["sliding_window_pattern"]
        return [(number + 1) % period > 0 for number in range(hf_config["num_hidden_layers"])]

    def rotary_from_hf(self, hf_config: HfConfig) -> HfConfig:
        by_type = hf_config.get("rope_parameters") or {}
        full = rotary_settings(by_type.get("full_attention") or hf_config.get("rope_scaling") or {}, hf_config)
        local = {"rope_theta": hf_config["rope_local_base_freq"]}
        sliding = rotary_settings(by_type.get("sliding_attention") or {}, local)
        if "factor" in sliding:
            raise refusal("a factor for sliding_attention", sliding["factor"], [None])
        return full | {"window_base": sliding["base"]}

    def rotary_to_hf(self, model: ModelSpec) -> HfConfig:
        keys = super().rotary_to_hf(model)
        return keys and keys | {"rope_local_base_freq": model.positions.settings.window_base or keys["rope_theta"]}
