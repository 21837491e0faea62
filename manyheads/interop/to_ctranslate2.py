"""A model as CTranslate2's `TransformerSpec`, filled directly: its Marian loader would start from a zero vector."""

from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.sentence_piece import BOS, EOS, TOKENIZER_FILE, UNK, Tokenizer
from manyheads.interop.weights import SIDES, Affine, Sublayer, Weights
from manyheads.model.costs import RELATIVE_REACH

PACKAGE = "ctranslate2"

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "swish": "SWISH", "swiglu": "SWISH", "geglu": "GELUTanh"}
_QUANTISATIONS = {"fp32": None, "fp16": "float16", "int8": "int8"}


def requirements(model: ModelConfig) -> dict[str, list]:
    return {"qk_norm": [False], "d_v": [model.key_size]}


def write(folder: ModelFolder, tokenizer: bytes, output: Path, precision: str) -> None:
    weights, model = Weights(folder), folder.card.model
    spec = _empty_spec(model)
    for stack, side in SIDES.items():
        part = getattr(spec, stack)
        (part.embeddings[0] if stack == "encoder" else part.embeddings).weight = weights.matrix(side)
        part.scale_embeddings = model.scale_embeddings
        if model.positions in ("sinusoidal", "learned"):
            part.position_encodings.encodings = weights.positions(stack)
        elif model.positions == "rotary":
            vars(part).pop("position_encodings", None)  # the encoder's spec has them whatever it is told
        if model.norm == "pre":
            _set_norm(part.layer_norm, weights.affine(f"{stack}_norm"))
    spec.decoder.projection.weight = weights.matrix("output")
    if model.scale_output:
        spec.decoder.scale_outputs = weights.output_scale
    for sublayer in weights.sublayers():
        _set_sublayer(getattr(spec, sublayer.stack).layer[sublayer.layer], sublayer, weights)

    pieces = Tokenizer(folder.tokenizer_file).pieces(range(folder.card.vocab_size))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    config = spec.config
    config.unk_token, config.bos_token, config.eos_token = pieces[UNK], pieces[BOS], pieces[EOS]
    config.decoder_start_token, config.add_source_eos = pieces[BOS], True
    config.layer_norm_epsilon = 1e-5 if model.norm_type == "layer" else 1e-6
    spec.validate()
    spec.optimize(quantization=_QUANTISATIONS[precision])
    spec.save(str(output))
    (output / TOKENIZER_FILE).write_bytes(tokenizer)


def _empty_spec(model: ModelConfig) -> Any:
    from ctranslate2 import specs

    options = {
        "num_heads": model.heads,
        "pre_norm": model.norm == "pre",
        "activation": specs.Activation[_ACTIVATIONS[model.activation]],
        "ffn_glu": model.is_gated,
        "rms_norm": model.norm_type == "rms",
        "relative_attention_bias": model.positions == "relative",
        **({"rotary_dim": model.key_size, "head_dim": model.key_size} if model.positions == "rotary" else {}),
    }
    return specs.TransformerSpec(
        specs.TransformerEncoderSpec(model.encoder_layers, **options),
        specs.TransformerDecoderSpec(model.decoder_layers, **options),
    )


def _set_norm(spec: Any, norm: Affine) -> None:
    spec.gamma = norm.weight
    if hasattr(spec, "beta"):
        spec.beta = norm.bias


def _set_sublayer(layer: Any, sublayer: Sublayer, weights: Weights) -> None:
    model = weights.model
    if sublayer.kind == "feed_forward":
        spec = layer.ffn
        linears = [spec.linear_0, *([spec.linear_0_noact] if model.is_gated else []), spec.linear_1]
        for linear, (weight, bias) in zip(linears, sublayer.projections, strict=True):
            linear.weight = np.ascontiguousarray(weight)
            if model.bias:
                linear.bias = bias
    else:
        is_self = sublayer.kind == "self_attention"
        spec = layer.self_attention if is_self else layer.attention
        q, k, v, out = (projection.weight for projection in sublayer.projections)
        for linear, parts in zip(spec.linear, [[q, k, v], [out]] if is_self else [[q], [k, v], [out]], strict=True):
            linear.weight = np.ascontiguousarray(np.concatenate(parts))
        spec.queries_scale = model.key_size**-0.5
        if is_self and model.positions == "relative":
            spec.relative_attention_bias = np.ascontiguousarray(weights.positions(sublayer.stack))
            spec.relative_attention_max_distance = np.int32(RELATIVE_REACH)
    _set_norm(spec.layer_norm, sublayer.norm)


class Loaded:
    def __init__(self, folder: Path) -> None:
        import ctranslate2

        ctranslate2.set_log_level(40)  # it warns that a CPU computes fp16 weights in fp32
        self._translator = ctranslate2.Translator(str(folder))
        self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / TOKENIZER_FILE))
        self._never_written = Tokenizer(folder / TOKENIZER_FILE).never_written

    def _cut(self, text: str) -> list[list[str]]:
        return [self._pieces.encode(text, out_type=str)]

    def log_probabilities(self, source: str, target: str) -> list[float]:
        return self._translator.score_batch(self._cut(source), self._cut(target))[0].log_probs

    def greedy(self, source: str, most_tokens: int) -> list[int]:
        special = [[self._pieces.id_to_piece(id_)] for id_ in self._never_written]
        (result,) = self._translator.translate_batch(
            self._cut(source), beam_size=1, max_decoding_length=most_tokens, suppress_sequences=special
        )
        return self._pieces.piece_to_id(result.hypotheses[0])
