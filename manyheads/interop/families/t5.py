"""T5 and mT5."""

from collections.abc import Iterator

import numpy as np

from manyheads.config.resolved import ModelSpec
from manyheads.interop.families.base import Family, HfConfig
from manyheads.interop.hf_files import Tensors
from manyheads.interop.weights import Weights
from manyheads.model.positions.relative import RELATIVE_BUCKETS, RELATIVE_REACH

_LAYER = "{stack}.block.{0}.layer"
_ATTENTIONS = {"self_attention": "0.SelfAttention", "cross_attention": "1.EncDecAttention"}
_FEED_FORWARDS = {"encoder": 1, "decoder": 2}


class T5(Family):
    """T5 and mT5, which have relative positions, RMS norms and no biases."""

    model_types = {"t5": "T5", "mt5": "MT5"}
    takes_any = True
    has_t5s_tokenizer = True
    settings = {"norm": "pre", "norm_type": "rms", "bias": False, "positions": "relative"}
    settings |= {"scale_embeddings": False, "scale_attention": False}
    keys = {
        "num_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "d_model": "d_model",
        "d_ff": "d_ff",
        "num_heads": "heads",
        "d_kv": "d_k",
        "dropout_rate": "dropout",
        "layer_norm_epsilon": "norm_eps",
        "feed_forward_proj": "activation",
    }
    defaults = {"dropout_rate": 0.1, "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu"}
    defaults |= {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    fixed = {"relative_attention_num_buckets": RELATIVE_BUCKETS, "relative_attention_max_distance": RELATIVE_REACH}
    activations = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "swish"}
    activations |= {"gated-gelu": "geglu", "gated-silu": "swiglu"}
    folded = dict.fromkeys(("max_positions", "scale_embeddings", "scale_attention", "scale_output"))
    folded |= {"tie_embeddings": ["inputs"]}
    names = {
        "embeddings.shared": "shared",
        "embeddings.output": "lm_head",
        "positions.*": "{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "*_norm": "{stack}.final_layer_norm",
        **{f"*.#.norms.{kind}": f"{_LAYER}.{hf_part[0]}.layer_norm" for kind, hf_part in _ATTENTIONS.items()},
        **{f"{stack}.#.norms.feed_forward": f"{_LAYER}.{n}.layer_norm" for stack, n in _FEED_FORWARDS.items()},
        **{
            f"*.#.{kind}.{part}": f"{_LAYER}.{hf_part}.{part[0]}"
            for kind, hf_part in _ATTENTIONS.items()
            for part in ("query", "key", "value", "out")
        },
        **{
            f"{stack}.#.feed_forward.{part}": f"{_LAYER}.{n}.DenseReluDense.{hf_part}"
            for stack, n in _FEED_FORWARDS.items()
            for part, hf_part in {"gate": "wi_0", "up": "wi", "down": "wo"}.items()
        },
    }
    aliases = {"shared.weight": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")}
    derived = r"EncDecAttention.relative_attention_bias|^lm_head"  # the first models have one, and never use it

    def hf_name(self, model: ModelSpec, name: str) -> str:
        return super().hf_name(model, name).replace(".wi.", ".wi_1." if model.is_gated else ".wi.")

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        decoder_layers = hf_config.get("num_decoder_layers") or hf_config.get("num_layers")
        values = super().model_from_hf(hf_config | {"num_decoder_layers": decoder_layers})
        # transformers 4 scales the output if it is tied. Version 5 says "tied" of all, and has a key for the scale.
        is_scaled = hf_config.get("scale_decoder_outputs", hf_config.get("tie_word_embeddings", True))
        return values | {"d_v": values["d_k"], "scale_output": is_scaled and hf_config["model_type"] == "t5"}

    def completed(self, model: ModelSpec, tensors: Tensors) -> ModelSpec:
        """Tie the output matrix to the embeddings, unless the tensors have one that differs."""
        is_tied = "lm_head.weight" not in tensors or np.array_equal(tensors["lm_head.weight"], tensors["shared.weight"])
        return super().completed(model, tensors).model_copy(update={"tie_embeddings": is_tied or "inputs"})

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        return super().model_to_hf(model, head, ids) | {"tie_word_embeddings": _is_tied(model)}

    def hf_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        """Add an output matrix if the model's is tied, but its scales keep T5 from tying it."""
        yield from super().hf_tensors(weights)
        if weights.model.tie_embeddings is True and not _is_tied(weights.model):
            yield "lm_head.weight", weights.matrix("output") * weights.output_scale

    def written(self, weights: Weights, name: str) -> np.ndarray:
        """Work the model's scales into the weights, since T5 scales neither its embeddings nor its attention."""
        scales = {"shared": weights.input_scale, "output": weights.output_scale, "query": weights.query_scale}
        return weights[name] * scales.get(name.split(".")[-2], 1)


def _is_tied(model: ModelSpec) -> bool:
    """Return the model's `tie_word_embeddings` in T5's config, which also says that the output is scaled."""
    return model.tie_embeddings is True and model.scale_output and not model.scale_embeddings
