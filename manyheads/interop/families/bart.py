"""BART and mBART. Marian, M2M100 and their relatives name their layers as BART does."""

import re

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.bundle import LANGUAGE, Bundle
from manyheads.interop.families.base import Family, HfConfig
from manyheads.interop.hf_files import Tensors
from manyheads.interop.weights import Weights

LAYER = "model.{stack}.layers.{0}"
_ATTENTIONS = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
_OUTPUT_BIAS = "embeddings.shared.bias"


class BartLike(Family):
    """The base of the families whose configs and tensors are named as BART's are."""

    settings = {"attention_bias": True, "output_bias": True}
    keys = {
        "encoder_layers": "encoder_layers",
        "decoder_layers": "decoder_layers",
        "d_model": "d_model",
        "encoder_ffn_dim": "d_ff",
        "decoder_ffn_dim": "d_ff",
        "encoder_attention_heads": "heads",
        "decoder_attention_heads": "heads",
        "activation_function": "activation",
        "max_position_embeddings": "max_positions",
        "scale_embedding": "scale_embeddings",
        "dropout": "dropout",
    }
    defaults = {"activation_function": "gelu", "scale_embedding": False, "dropout": 0.1}
    defaults |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    names = {
        "embeddings.shared": "model.shared",
        _OUTPUT_BIAS: "final_logits_bias",
        "positions.*": "model.{stack}.embed_positions",
        **{f"{side}_norm": "model.{stack}.layernorm_embedding" for side in ("source", "target")},
        "*_norm": "model.{stack}.layer_norm",
        **{f"*.#.norms.{kind}": f"{LAYER}.{hf_kind}_layer_norm" for kind, hf_kind in _ATTENTIONS.items()},
        "*.#.norms.feed_forward": f"{LAYER}.final_layer_norm",
        **{
            f"*.#.{kind}.{part}": f"{LAYER}.{hf_kind}.{projection}"
            for kind, hf_kind in _ATTENTIONS.items()
            for part, projection in _PROJECTIONS.items()
        },
        "*.#.feed_forward.up": f"{LAYER}.fc1",
        "*.#.feed_forward.down": f"{LAYER}.fc2",
    }
    prefix = "model."
    aliases = {
        "model.shared.weight": (
            "model.encoder.embed_tokens.weight",
            "model.decoder.embed_tokens.weight",
            "lm_head.weight",
        )
    }
    derived = r"embed_positions\."

    def read(self, tensors: Tensors, model: ModelSpec, name: str) -> np.ndarray:
        """Flatten the output bias, which is one row there, and give zeros if the model has none."""
        if name != _OUTPUT_BIAS:
            return super().read(tensors, model, name)
        has_bias = "final_logits_bias" in tensors
        return tensors["final_logits_bias"].ravel() if has_bias else 0 * tensors["model.shared.weight"][:, 0]

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """Give the output bias the shape of one row."""
        values = super().written(weights, name)
        return values[None] if name == _OUTPUT_BIAS else values

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        further = {"attention_dropout": model.attention_dropout, "forced_eos_token_id": None}
        return super().model_to_hf(model, head, ids) | further


class Bart(BartLike):
    """BART, which has learned positions and a norm on its embeddings."""

    model_types = {"bart": "Bart"}
    settings = BartLike.settings | {"positions": "learned", "embedding_norm": True}
    skipped_positions = 2

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        """Put the start token before a source, and before a target unless the model was tuned to do without it."""
        first = [bundle.conventions.specials["bos"]]
        return {"before": (first, first if generation.get("forced_bos_token_id") is not None else [])}


class MBart(Bart):
    """mBART and mBART-50, which are pre-norm and mark each text with its language.

    The first has the language last, and starts from it. mBART-50 has it first, and starts from the end token.
    """

    model_types = {"mbart": "MBart"}
    settings = Bart.settings | {"norm": "pre", "start_token": "last"}

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        """Add two keys that CTranslate2 reads, though transformers no longer does."""
        return super().model_to_hf(model, head, ids) | {"normalize_before": True, "normalize_embedding": True}

    def frames(self, bundle: Bundle, generation: HfConfig) -> HfConfig:
        codes = [token for token in bundle.hf_ids if re.fullmatch(r"[a-z]{2,3}_[A-Z]{2}", token)]
        config = bundle.json("tokenizer_config.json")
        is_first = "MBart50" in (config.get("tokenizer_class") or generation.get("tokenizer_class") or "")
        return {"languages": codes} | ({"before": ([LANGUAGE], [LANGUAGE])} if is_first else {"after": [LANGUAGE]})
