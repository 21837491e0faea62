"""A model as one of transformers' own: Marian for post-norm, Pegasus or Blenderbot for pre-norm, or T5."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.tensors import FILE_BYTES, save_arrays
from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.sentence_piece import BOS, EOS, PAD, UNK, Tokenizer
from manyheads.interop import t5
from manyheads.interop.weights import SUBLAYERS, Affine, Weights

PACKAGE = "transformers"

_Tensors = Iterator[tuple[str, np.ndarray]]
_SPECIAL_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
_ATTENTIONS = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}


def requirements(model: ModelConfig) -> dict[str, list]:
    """Of the nearest of its models."""
    if model.positions == "relative":
        t5_needs = {"norm": ["pre"], "norm_type": ["rms"], "bias": [False], "tie_embeddings": [True, "inputs"]}
        return {**t5_needs, "qk_norm": [False], "d_v": [model.key_size]}  # type: ignore[dict-item]
    head_size = model.d_model / model.heads
    return {
        "positions": ["sinusoidal", "learned"] if model.norm == "pre" else ["sinusoidal"],
        "activation": ["relu", "gelu", "swish"],
        "norm_type": ["layer"],
        "qk_norm": [False],
        "tie_embeddings": [True],
        "scale_output": [False],
        **{key: [int(head_size) if head_size.is_integer() else "d_model / heads"] for key in ("d_k", "d_v")},
    }


def write(folder: ModelFolder, tokenizer: bytes, output: Path, precision: str) -> None:
    weights, card = Weights(folder), folder.card
    config, tensors = (_t5 if card.model.positions == "relative" else _marian_family)(weights)
    _save_shards(tensors, output)
    ours = Tokenizer(folder.tokenizer_file)
    pieces = ours.pieces(range(card.vocab_size))
    files = {
        "config": config | _SPECIAL_IDS | {"vocab_size": card.vocab_size, "is_encoder_decoder": True},
        "generation_config": {
            **_SPECIAL_IDS,
            "num_beams": card.decode.beam,
            **({"length_penalty": card.decode.length_penalty} if card.decode.beam > 1 else {}),
            "max_length": card.model.max_positions,
            "suppress_tokens": ours.never_written,
            "begin_suppress_tokens": [EOS],
        },
        # Marian's tokenizer is the one that runs any SentencePiece model as it is.
        "tokenizer_config": {
            "tokenizer_class": "MarianTokenizer",
            **{f"{role}_token": pieces[id_] for role, id_ in {"pad": PAD, "unk": UNK, "eos": EOS}.items()},
            "model_max_length": card.model.max_positions,
            "clean_up_tokenization_spaces": False,
        },
        "vocab": {piece: id_ for id_, piece in enumerate(pieces)},
    }
    for name, content in files.items():
        (output / f"{name}.json").write_text(json.dumps(content, indent=1))
    for name in ("source.spm", "target.spm"):
        (output / name).write_bytes(tokenizer)


def _marian_family(weights: Weights) -> tuple[dict[str, Any], _Tensors]:
    model = weights.model
    family = "Marian" if model.norm == "post" else "Pegasus" if model.positions == "sinusoidal" else "Blenderbot"
    config = {
        "model_type": family.lower(),
        "architectures": ["MarianMTModel" if family == "Marian" else f"{family}ForConditionalGeneration"],
        "d_model": model.d_model,
        "activation_function": model.activation,
        "max_position_embeddings": model.max_positions,
        "scale_embedding": model.scale_embeddings,
        "dropout": model.dropout,
        "attention_dropout": model.attention_dropout,
        "forced_eos_token_id": None,
    }
    for stack in SUBLAYERS:
        sizes = {"layers": getattr(model, f"{stack}_layers"), "attention_heads": model.heads, "ffn_dim": model.d_ff}
        config |= {f"{stack}_{key}": value for key, value in sizes.items()}
    return config, _marian_tensors(weights)


def _marian_tensors(weights: Weights) -> _Tensors:
    model = weights.model
    # Their sinusoids are all the sines and then all the cosines, so every d_model axis is put in that order.
    order = np.r_[0 : model.d_model : 2, 1 : model.d_model : 2]

    def named(name: str, affine: Affine, is_input: bool = False) -> _Tensors:
        yield f"model.{name}.weight", affine.weight[:, order] if is_input else affine.weight[order]
        yield f"model.{name}.bias", affine.bias if is_input else affine.bias[order]

    yield "model.shared.weight", (embedding := weights.matrix("source"))[:, order]
    yield "final_logits_bias", np.zeros((1, len(embedding)), np.float32)
    for stack in SUBLAYERS if model.norm == "pre" else ():
        yield from named(f"{stack}.layer_norm", weights.affine(f"{stack}_norm"))
        yield f"model.{stack}.embed_positions.weight", weights.positions(stack)[:, order]
    for stack, layer, kind, norm, projections in weights.sublayers():
        attention = _ATTENTIONS.get(kind)
        names = [f"{attention}.{part}_proj" for part in ("q", "k", "v", "out")] if attention else ["fc1", "fc2"]
        yield from named(f"{stack}.layers.{layer}.{attention or 'final'}_layer_norm", norm)
        for name, projection in zip(names, projections, strict=True):
            yield from named(f"{stack}.layers.{layer}.{name}", projection, is_input=name != names[-1])


def _t5(weights: Weights) -> tuple[dict[str, Any], _Tensors]:
    model = weights.model
    is_tied = model.tie_embeddings is True and model.scale_output and not model.scale_embeddings
    config = {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "num_layers": model.encoder_layers,
        "num_decoder_layers": model.decoder_layers,
        "d_model": model.d_model,
        "d_ff": model.d_ff,
        "num_heads": model.heads,
        "d_kv": model.key_size,
        "dropout_rate": model.dropout,
        "feed_forward_proj": next(theirs for theirs, ours in t5.ACTIVATIONS.items() if ours == model.activation),
        "tie_word_embeddings": is_tied,  # which also says that the output is scaled
        **t5.FIXED,
    }
    return config, _t5_tensors(weights, is_tied)


def _t5_tensors(weights: Weights, is_tied: bool) -> _Tensors:
    model = weights.model
    yield "shared.weight", weights.matrix("source") * weights.input_scale
    if not is_tied:
        yield "lm_head.weight", weights.matrix("output") * weights.output_scale
    for stack in SUBLAYERS:
        yield f"{stack}.final_layer_norm.weight", weights[f"{stack}_norm.weight"]
        yield f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", weights.positions(stack)
    for stack, layer, kind, norm, projections in weights.sublayers():
        place = f"{stack}.block.{layer}.layer.{SUBLAYERS[stack].index(kind)}"
        names = list("qkvo") if kind != "feed_forward" else ["wi_0", "wi_1", "wo"] if model.is_gated else ["wi", "wo"]
        yield f"{place}.layer_norm.weight", norm.weight
        for name, (weight, _) in zip(names, projections, strict=True):
            yield f"{place}.{t5.MODULES[kind]}.{name}.weight", weight * model.key_size**-0.5 if name == "q" else weight


def _save_shards(tensors: Iterable[tuple[str, np.ndarray]], output: Path) -> None:
    files: dict[str, str] = {}
    pending: dict[str, np.ndarray] = {}

    def flush() -> None:
        path = output / f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_arrays(pending, path, {"format": "pt"})
        files.update(dict.fromkeys(pending, path.name))
        pending.clear()

    for name, values in tensors:
        if sum(held.nbytes for held in pending.values()) > 4 * FILE_BYTES:
            flush()
        pending[name] = np.ascontiguousarray(values)
    flush()
    if len(names := set(files.values())) == 1:
        (output / names.pop()).rename(output / "model.safetensors")
    else:
        (output / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


class Loaded:
    def __init__(self, folder: Path) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def log_probabilities(self, source: str, target: str) -> list[float]:
        inputs = self._tokenizer([source], text_target=[target], return_tensors="pt")
        return self._model(**inputs).logits.log_softmax(-1).gather(2, inputs["labels"][..., None]).flatten().tolist()

    def greedy(self, source: str, most_tokens: int) -> list[int]:
        inputs = self._tokenizer([source], return_tensors="pt")
        return self._model.generate(**inputs, num_beams=1, max_new_tokens=most_tokens)[0].tolist()
