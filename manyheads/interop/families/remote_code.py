"""Any model of built-in layers, with a modelling file of its own. Its settings and its tensors have our names."""

from collections.abc import Container

from manyheads.config.resolved import ModelSpec
from manyheads.config.support import ANY, unsupported_keys, with_plain_rotary
from manyheads.interop.families.base import HEADS, Family, HfConfig

MODELING = "modeling_manyheads"
TOKENIZATION = "tokenization_manyheads"
OWN_TOKENIZER = "manyheads.tokenizer"  # our file of it, for an import

# What the modelling file has code for.
_SUPPORTED: dict[str, Container] = dict.fromkeys(
    [
        "encoder_layers",
        "decoder_layers",
        "d_model",
        "d_ff",
        "heads",
        "d_k",
        "max_positions",
        "norm_eps",
        "block_size",
        "embedding_norm",
        "bias",
        "output_bias",
        "scale_embeddings",
        "scale_attention",
        "scale_output",
        "kv_heads",
        "d_v",
        "qk_norm",
        "token_types",
        "word_positions",
        "window",
        "global_tokens",
        "random_blocks",
        "experts",
        "experts_per_token",
        "expert_every",
        "shared_experts",
        "expert_scale",
    ],
    ANY,
)
_SUPPORTED |= {
    "attention_bias": [False, True, "qkv"],
    "tie_embeddings": [False, True, "inputs"],
    "norm": ["post", "pre"],
    "norm_type": ["layer", "rms"],
    "activation": ["relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"],
    "positions": ["sinusoidal", "learned", "rotary", "relative"],
    "sinusoids": ["paper", "marian", "fairseq"],
    "start_token": ["bos", "pad", "eos", "last"],
    "pooling": ["mean", "first"],
    "output_transform": [None, "masked", "pooler"],
}


class RemoteCode(Family):
    """The family for a model that no class of transformers fits, whose export carries its own code."""

    model_types = {"manyheads": "Manyheads"}
    heads = {head: f"For{head}" for head in HEADS}
    takes_any = True

    def hf_name(self, model: ModelSpec, name: str) -> str:
        return name

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        return hf_config.get("settings", {})

    def misfits(self, model: ModelSpec, head: str) -> list[str]:
        return unsupported_keys(with_plain_rotary(model), _SUPPORTED)

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        sizes = {"d_k": model.key_size, "d_v": model.value_size, "kv_heads": model.key_heads, "norm_eps": model.epsilon}
        base = getattr(model.positions.settings, "base", None)
        return super().model_to_hf(model, head, ids) | {
            "auto_map": {
                "AutoConfig": f"{MODELING}.ManyheadsConfig",
                f"AutoModelFor{head}": f"{MODELING}.ManyheadsFor{head}",
            },
            "settings": model.model_dump(mode="json"),
            "sizes": sizes | {"two_texts": model.two_texts, "positions": model.positions.name, "rotary_base": base},
            "num_hidden_layers": model.decoder_layers or model.encoder_layers,
            "tie_word_embeddings": False,  # a shared matrix is stored once, under one name
            "use_cache": not model.word_positions,
        }
