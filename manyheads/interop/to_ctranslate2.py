"""A model as CTranslate2's `TransformerSpec`, filled directly: its Marian loader would start from a zero vector."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.base import BOS, EOS, TOKENIZER_FILE, UNK
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.interop.families.base import PAPERS_LAYERS
from manyheads.interop.weights import Weights
from manyheads.model.positions import RELATIVE_REACH
from manyheads.model.structure import SIDES, stacks, sublayers

PACKAGE = "ctranslate2"

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "swish": "SWISH", "swiglu": "SWISH", "geglu": "GELUTanh"}
_QUANTISATIONS = {"fp32": None, "fp16": "float16", "int8": "int8"}


def requirements(model: ModelConfig) -> dict[str, list]:
    return {**PAPERS_LAYERS, "d_v": [model.key_size]}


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
            _set_norm(part.layer_norm, weights, f"{stack}_norm")
        for layer, kind in product(range(len(stacks(model)[stack])), sublayers(model, stack)):
            _set_sublayer(part.layer[layer], weights, stack, layer, kind)
    spec.decoder.projection.weight = weights.matrix("output")
    if model.scale_output:
        spec.decoder.scale_outputs = weights.output_scale
    pieces = SentencePiece(folder.tokenizer_file).pieces(range(folder.card.vocab_size))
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


def _set_norm(spec: Any, weights: Weights, name: str) -> None:
    spec.gamma = weights[f"{name}.weight"]
    if hasattr(spec, "beta"):
        spec.beta = weights.bias(name)


def _set_sublayer(layer_spec: Any, weights: Weights, stack: str, layer: int, kind: str) -> None:
    model, name = weights.model, f"{stack}.{layer}.{kind}"
    if kind == "feed_forward":
        spec = layer_spec.ffn
        ups = {"gate": spec.linear_0, "up": spec.linear_0_noact} if model.is_gated else {"up": spec.linear_0}
        for part, linear in (ups | {"down": spec.linear_1}).items():
            linear.weight = np.ascontiguousarray(weights[f"{name}.{part}.weight"])
            if model.bias:
                linear.bias = weights.bias(f"{name}.{part}")
    else:
        is_self = kind == "self_attention"
        spec = layer_spec.self_attention if is_self else layer_spec.attention
        q, k, v, out = (weights[f"{name}.{part}.weight"] for part in ("query", "key", "value", "out"))
        for linear, parts in zip(spec.linear, [[q, k, v], [out]] if is_self else [[q], [k, v], [out]], strict=True):
            linear.weight = np.ascontiguousarray(np.concatenate(parts))
        spec.queries_scale = model.key_size**-0.5
        if is_self and model.positions == "relative":
            spec.relative_attention_bias = np.ascontiguousarray(weights.positions(stack))
            spec.relative_attention_max_distance = np.int32(RELATIVE_REACH)
    _set_norm(spec.layer_norm, weights, f"{stack}.{layer}.norms.{kind}")


class Loaded:
    def __init__(self, folder: Path) -> None:
        import ctranslate2

        ctranslate2.set_log_level(40)  # it warns that a CPU computes fp16 weights in fp32
        self._translator = ctranslate2.Translator(str(folder))
        self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / TOKENIZER_FILE))
        self._never_written = SentencePiece(folder / TOKENIZER_FILE).never_written

    def _cut(self, text: str) -> list[list[str]]:
        return [self._pieces.encode(text, out_type=str)]

    def ids(self, source: str) -> list[int]:
        return self._pieces.encode(source)

    def log_probabilities(self, source: str, target: str) -> list[float]:
        return self._translator.score_batch(self._cut(source), self._cut(target))[0].log_probs

    def greedy(self, source: str, most_tokens: int) -> list[int]:
        special = [[self._pieces.id_to_piece(id_)] for id_ in self._never_written]
        (result,) = self._translator.translate_batch(
            self._cut(source), beam_size=1, max_decoding_length=most_tokens, suppress_sequences=special
        )
        return self._pieces.piece_to_id(result.hypotheses[0])
