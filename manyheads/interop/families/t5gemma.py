"""T5Gemma, which is Gemma 2 as an encoder and a decoder. Its config has a section for each."""

from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.bundle import Bundle
from manyheads.errors import UserError
from manyheads.interop.families.base import HfConfig, refusal
from manyheads.interop.families.gemma import Gemma2
from manyheads.interop.families.llama import ATTENTION_PARTS, FEED_FORWARD_PARTS

_LAYER = "model.{stack}.layers.{0}"
_SUBLAYERS = {"self_attention": "self_attn", "cross_attention": "cross_attn", "feed_forward": "feedforward"}
_OF_THE_WHOLE = ("model_type", "architectures", "is_encoder_decoder", "decoder_start_token_id")


class T5Gemma(Gemma2):
    """T5Gemma, where both stacks have layers of the same sizes. Their depths may differ."""

    model_types = {"t5gemma": "T5Gemma"}
    heads = {"Seq2SeqLM": "ForConditionalGeneration"}
    settings = Gemma2.settings | {"start_token": "bos"}
    folded = {}
    names = {
        "embeddings.source": "model.encoder.embed_tokens",
        "embeddings.target": "model.decoder.embed_tokens",
        "embeddings.shared": "model.decoder.embed_tokens",
        "embeddings.output": "lm_head.out_proj",
        "*_norm": "model.{stack}.norm",
        **{f"*.#.norms.{kind}": f"{_LAYER}.pre_{name}_layernorm" for kind, name in _SUBLAYERS.items()},
        **{f"*.#.norms.{kind}_output": f"{_LAYER}.post_{name}_layernorm" for kind, name in _SUBLAYERS.items()},
        **{
            f"*.#.{kind}.{part}": f"{_LAYER}.{_SUBLAYERS[kind]}.{name}"
            for kind in ("self_attention", "cross_attention")
            for part, name in ATTENTION_PARTS.items()
        },
        **{f"*.#.feed_forward.{part}": f"{_LAYER}.mlp.{part}_proj" for part in FEED_FORWARD_PARTS},
    }

    def model_from_hf(self, hf_config: HfConfig) -> HfConfig:
        encoder, decoder = (self._stack_from_hf(hf_config, stack) for stack in ("encoder", "decoder"))
        for key in sorted(encoder.keys() - {"decoder_layers", "window"}):
            if encoder[key] != decoder[key]:
                raise UserError(
                    f"has model.{key}={encoder[key]} beside another stack's {decoder[key]}, and ours are alike in that"
                )
        if decoder["window"] and not encoder["window"]:
            raise refusal("its encoder's sliding_window", None, ["one beside its decoder's"])
        return decoder | {
            "encoder_layers": encoder["decoder_layers"],
            "encoder_window": widened(encoder["window"], 1),
            "tie_embeddings": "target" if hf_config["tie_word_embeddings"] else False,
            "dropout": hf_config.get("dropout_rate", 0.0),
        }

    def _stack_from_hf(self, hf_config: HfConfig, stack: str) -> HfConfig:
        """Return the keys of `model` for one stack, as if it were a decoder by itself."""
        if not isinstance(hf_config.get(stack), dict):
            raise UserError(f"has no {stack}")
        return super().model_from_hf(self.filled_in(hf_config[stack] | {"model_type": hf_config["model_type"]}))

    def with_tokenizer(self, model: ModelSpec, bundle: Bundle) -> ModelSpec:
        return model

    def model_to_hf(self, model: ModelSpec, head: str, ids: dict[str, int]) -> HfConfig:
        as_decoder = {"decoder_layers": model.encoder_layers, "window": widened(model.encoder_window, -1)}
        stacks = {}
        for stack, spec in {"encoder": model.model_copy(update=as_decoder), "decoder": model}.items():
            whole = super().model_to_hf(spec, head, ids) | {"tie_word_embeddings": model.tie_embeddings == "target"}
            stacks[stack] = {key: value for key, value in whole.items() if key not in _OF_THE_WHOLE}
        of_both = [*_OF_THE_WHOLE, "tie_word_embeddings", "bos_token_id", "pad_token_id", "eos_token_id"]
        return {key: whole[key] for key in of_both} | stacks | {"dropout_rate": model.dropout}

    def with_vocab_size(self, hf_config: HfConfig, size: int) -> HfConfig:
        stacks = {stack: hf_config[stack] | {"vocab_size": size} for stack in ("encoder", "decoder")}
        return hf_config | stacks | {"vocab_size": size}


def widened(window: int | tuple | list | None, by: int) -> int | tuple | None:
    """Return `model.window` with each window so much wider. The encoder sees a token further than the decoder."""
    if isinstance(window, tuple | list):
        return tuple(each and each + by for each in window)
    return window and window + by
