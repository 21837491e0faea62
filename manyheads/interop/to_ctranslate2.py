"""A model as CTranslate2's `TransformerSpec`, filled directly: its Marian loader would start from a zero vector."""

import json
from collections.abc import Container
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from manyheads.checkpoint.model_folder import DESCRIPTION_FOLDER, ModelFolder
from manyheads.config.resolved import ModelSpec
from manyheads.config.support import ANY, unsupported_keys, with_plain_rotary
from manyheads.data.tokenizers.base import BOS, EOS, START_TOKENS, TOKENIZER_FILE, UNK, Tokenizer
from manyheads.data.tokenizers.bundle import DESCRIPTION
from manyheads.data.tokenizers.hugging_face import read_description
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.errors import UserError
from manyheads.interop.check import Example
from manyheads.interop.generation import ctranslate2_options
from manyheads.interop.to_hf_tokenizer import standalone
from manyheads.interop.weights import Weights, hf_order
from manyheads.model.positions.relative import RELATIVE_REACH
from manyheads.model.structure import SIDES

OPTIONS_FILE = "decoding.json"
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
_ACTIVATIONS |= {"swiglu": "SWISH", "geglu": "GELUTanh"}
_QUANTISATIONS = {"fp32": None, "fp16": "float16", "int8": "int8"}
_SUPPORTED: dict[str, Container] = dict.fromkeys(
    [
        "encoder_layers",
        "decoder_layers",
        "d_model",
        "d_ff",
        "heads",
        "kv_heads",
        "d_k",
        "max_positions",
        "norm_eps",
        "block_size",
        "embedding_norm",
        "bias",
        "attention_bias",
        "output_bias",
        "tie_embeddings",
        "scale_embeddings",
        "scale_attention",
        "scale_output",
        "pooling",
        "expert_every",
        "expert_scale",
    ],
    ANY,
)
_SUPPORTED |= {
    "qk_norm": [False, "self"],  # in cross-attention, it takes one norm of the queries of all heads together
    "norm": ["post", "pre"],
    "norm_type": ["layer", "rms"],
    "activation": list(_ACTIVATIONS),
    "positions": ["sinusoidal", "learned", "rotary", "relative"],
    "sinusoids": ["paper", "marian", "fairseq"],
    "start_token": ["bos", "pad", "eos", "last"],
}


def misfits(model: ModelSpec) -> list[str]:
    """Return a phrase for each of the model's keys that CTranslate2 cannot express."""
    plain = with_plain_rotary(model).model_copy(update={"d_v": model.value_size})
    return unsupported_keys(plain, _SUPPORTED | {"d_v": [model.key_size]})


def write(folder: ModelFolder, precision: str, output: Path) -> None:
    """Write a translation model for CTranslate2 into `output`, with its tokenizer and its decoding options."""
    weights = Weights(folder)
    model = folder.card.model
    tokenizer = folder.tokenizer()
    if len(tokenizer.between(*tokenizer.some_languages).frame("source").end) > 1:
        raise UserError(
            "this model has its language after the end token. Export it to huggingface, and give that to "
            "CTranslate2's ct2-transformers-converter"
        )
    if folder.card.prompt:
        raise UserError("CTranslate2 has no place for this model's data.prompt: export it to huggingface")
    spec = _empty_spec(model)
    _set_weights(spec, weights)
    _set_vocabulary(spec, tokenizer, model)
    spec.config.layer_norm_epsilon = model.epsilon
    spec.decoder.alignment_layer = np.int16(_aligning_layer(model))
    spec.decoder.alignment_heads = np.int16(1 if model.guided_alignment else model.heads)
    spec.validate()
    spec.optimize(quantization=_QUANTISATIONS[precision])
    spec.save(str(output))
    for name, content in _tokenizer_files(tokenizer).items():
        (output / name).write_bytes(content)
    options = ctranslate2_options(folder.card, tokenizer.pieces(tokenizer.never_written))
    (output / OPTIONS_FILE).write_text(json.dumps(options, indent=1) + "\n")
    (output / DESCRIPTION_FOLDER).mkdir()
    folder.card.write_with_tokenizer(output / DESCRIPTION_FOLDER, folder.tokenizer_file.read_bytes())


def _aligning_layer(model: ModelSpec) -> int:
    """Return the one decoder layer whose attention CTranslate2 gives. It is read where a token is the input."""
    return model.aligning_layer if model.guided_alignment else model.decoder_layers // 4


def _set_weights(spec: Any, weights: Weights) -> None:
    """Fill a `TransformerSpec` with all of the model's weights."""
    model = weights.model
    for stack, side in SIDES.items():
        part = getattr(spec, stack)
        embeddings = part.embeddings[0] if stack == "encoder" else part.embeddings
        embeddings.weight = weights.matrix(side)
        part.scale_embeddings = model.scale_embeddings
        if model.positions.name in ("sinusoidal", "learned"):
            part.position_encodings.encodings = weights.positions(stack)
        elif model.positions.name == "rotary":
            vars(part).pop("position_encodings", None)  # the encoder's spec has them whatever it is told
        if model.norm == "pre":
            _set_norm(part.layer_norm, weights, f"{stack}_norm")
        if model.embedding_norm:
            _set_norm(part.layernorm_embedding, weights, f"{side}_norm")
    for layer in model.layers:
        for kind in layer.sublayers:
            _set_sublayer(getattr(spec, layer.stack).layer[layer.number], weights, layer.stack, layer.number, kind)
    spec.decoder.projection.weight = weights.matrix("output")
    if model.output_bias:
        spec.decoder.projection.bias = weights.bias(f"embeddings.{model.matrix_of('output')}")
    if model.scale_output:
        spec.decoder.scale_outputs = weights.output_scale


def _set_vocabulary(spec: Any, tokenizer: Tokenizer, model: ModelSpec) -> None:
    """Give a `TransformerSpec` the pieces of both sides, and tell it the special ones."""
    pieces = _pieces(tokenizer)
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    config = spec.config
    start = START_TOKENS.get(model.start_token, EOS)
    specials = tokenizer.pieces([UNK, BOS, EOS, start])
    config.unk_token, config.bos_token, config.eos_token, config.decoder_start_token = specials
    config.add_source_eos = _source_has_end(tokenizer)


def _source_has_end(tokenizer: Tokenizer) -> bool:
    """Return whether a source has an end token. That of a model which was adapted from a language model has none."""
    return bool(tokenizer.between(*tokenizer.some_languages).frame("source").end)


def _pieces(tokenizer: Tokenizer) -> list[str]:
    """Return the vocabulary's pieces in the order of the export's ids."""
    return tokenizer.pieces(np.argsort(hf_order(tokenizer)).tolist())


def _tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Return the content of the tokenizer's files, by name.

    A SentencePiece model that serves both sides is always `tokenizer.model`.
    """
    if isinstance(tokenizer, SentencePiece):
        return {TOKENIZER_FILE: standalone(tokenizer)}
    files = tokenizer.bundle.files
    models = set(tokenizer.bundle.conventions.sentence_piece or ["spiece.model"])
    if len(models) == 1 and models <= files.keys():
        return files | {TOKENIZER_FILE: files[min(models)]}
    return dict(files)


def _empty_spec(model: ModelSpec) -> Any:
    """Return a `TransformerSpec` with the model's structure and no weights."""
    from ctranslate2 import specs

    options = {
        "num_heads": model.heads,
        "pre_norm": model.norm == "pre",
        "activation": specs.Activation[_ACTIVATIONS[model.activation]],
        "ffn_glu": model.is_gated,
        "rms_norm": model.norm_type == "rms",
        "layernorm_embedding": model.embedding_norm,
        "relative_attention_bias": model.positions.name == "relative",
        "qk_norm": bool(model.qk_norm),
    }
    if model.key_heads != model.heads:
        options |= {"num_heads_kv": model.key_heads, "head_dim": model.key_size}
    if model.positions.name == "rotary":
        options |= {"rotary_dim": model.key_size, "head_dim": model.key_size}
        options["rotary_base"] = model.positions.settings.base
    return specs.TransformerSpec(
        specs.TransformerEncoderSpec(model.encoder_layers, **options),
        specs.TransformerDecoderSpec(model.decoder_layers, **options),
    )


def _set_norm(spec: Any, weights: Weights, name: str) -> None:
    """Fill a norm's spec with the gain of the norm `name`, and with its bias if the spec has one."""
    spec.gamma = weights[f"{name}.weight"]
    if hasattr(spec, "beta"):
        spec.beta = weights.bias(name)


def _set_sublayer(layer_spec: Any, weights: Weights, stack: str, layer: int, kind: str) -> None:
    """Fill a layer's spec with the weights and the norm of its sublayer `kind`."""
    model = weights.model
    name = f"{stack}.{layer}.{kind}"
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
        q, k, v, out = (f"{name}.{part}" for part in ("query", "key", "value", "out"))
        groups = [[q, k, v], [out]] if is_self else [[q], [k, v], [out]]  # each is one matrix there
        for linear, parts in zip(spec.linear, groups, strict=True):
            linear.weight = np.ascontiguousarray(np.concatenate([weights[f"{part}.weight"] for part in parts]))
            if model.attention_bias:
                linear.bias = np.concatenate([weights.bias(part) for part in parts])
        spec.queries_scale = weights.query_scale
        if model.has_qk_norm(is_cross_attention=not is_self):
            _set_norm(spec.q_norm, weights, f"{name}.query_norm")
            _set_norm(spec.k_norm, weights, f"{name}.key_norm")
        elif model.qk_norm:
            del spec.q_norm, spec.k_norm
        if is_self and model.positions.name == "relative":
            spec.relative_attention_bias = np.ascontiguousarray(weights.positions(stack))
            spec.relative_attention_max_distance = np.int32(RELATIVE_REACH)
    _set_norm(spec.layer_norm, weights, f"{stack}.{layer}.norms.{kind}")


class Ctranslate2Model:
    """An export as CTranslate2 loads it, for the check. See `Exported` for its methods.

    Its tokenizer is run as its user would run it: by SentencePiece, or else by the tokenizers library.
    """

    caveat = ""

    def __init__(self, folder: ModelFolder, exported: Path) -> None:
        import ctranslate2

        ctranslate2.set_log_level(40)  # it warns that a CPU computes fp16 weights in fp32
        self._translator = ctranslate2.Translator(str(exported))
        self._folder = exported
        tokenizer = folder.tokenizer()
        self._pieces = _pieces(tokenizer)
        self._ids = {piece: id_ for id_, piece in enumerate(self._pieces)}
        self._never_written = tokenizer.pieces(tokenizer.never_written)
        self._adds_end = _source_has_end(tokenizer)
        self._unknown = tokenizer.pieces([UNK])[0]
        self._tags = {tag for tag in tokenizer.tags if tag in self._ids}

    def ids(self, text: str, is_target: bool) -> list[int]:
        models = (self._folder / name for name in (TOKENIZER_FILE, "target.spm" if is_target else "source.spm"))
        path = next(filter(Path.exists, models), None)
        if not path:
            return read_description(self._folder / DESCRIPTION).encode(text, add_special_tokens=False).ids
        cut = sentencepiece.SentencePieceProcessor(model_file=str(path)).encode
        pieces: list[str] = []
        for is_tag, group in groupby(text.split(" "), lambda word: word in self._tags):
            words = list(group)
            pieces += words if is_tag else cut(" ".join(words), out_type=str)  # an imported model's tag stays whole
        return [self._ids.get(piece, self._ids[self._unknown]) for piece in pieces]

    def _source(self, ids: list[int]) -> list[list[str]]:
        """Return a batch of one source, as pieces and without any end token, which CTranslate2 adds."""
        return [[self._pieces[id_] for id_ in (ids[:-1] if self._adds_end else ids)]]

    def log_probabilities(self, example: Example) -> list[float]:
        """Return the log-probability of each target token. CTranslate2 adds the start and end tokens itself."""
        target = [self._pieces[id_] for id_ in example.target[1:]]
        return self._translator.score_batch(self._source(example.source), [target])[0].log_probs

    def greedy(self, source: list[int], opening: list[int], most_tokens: int) -> list[int]:
        prefix = [self._pieces[id_] for id_ in opening[1:]]
        (result,) = self._translator.translate_batch(
            self._source(source),
            [prefix] if prefix else None,
            beam_size=1,
            min_decoding_length=len(opening),
            max_decoding_length=len(opening) - 1 + most_tokens,
            suppress_sequences=[[piece] for piece in self._never_written],
        )
        return [self._ids[piece] for piece in result.hypotheses[0]]
