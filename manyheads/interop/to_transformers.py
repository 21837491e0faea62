"""A model as one of transformers' own, in the files of a model family."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.tensors import FILE_BYTES, save_arrays
from manyheads.data.tokenizers.base import BOS, EOS, PAD, UNK
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.interop.families.base import Family
from manyheads.interop.weights import Weights

PACKAGE = "transformers"

_SPECIAL_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}


def write(family: Family, folder: ModelFolder, tokenizer: bytes, output: Path, precision: str) -> None:
    card, config = folder.card, family.their_config(folder.card.model)
    _save_shards(family.their_tensors(Weights(folder)), output)
    ours = SentencePiece(folder.tokenizer_file)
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
            "added_tokens_decoder": {
                id_: {"content": token, "special": False, "normalized": False}
                for token, id_ in ours.added_tokens.items()
            },
        },
        "vocab": _language_codes(ours) | {piece: id_ for id_, piece in enumerate(pieces)},
    }
    for name, content in files.items():
        (output / f"{name}.json").write_text(json.dumps(content, indent=1))
    for name in ("source.spm", "target.spm"):
        (output / name).write_bytes(tokenizer)


def _language_codes(ours: SentencePiece) -> dict[str, int]:
    """Marian's tokenizer takes a `>>de<<` off the front of a text, and looks it up as it stands."""
    codes = [tag for tag in ours.tags if tag.startswith(">>") and tag.endswith("<<")]
    return {code: ids[-1] for code, ids in zip(codes, ours.encode(codes), strict=True)}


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

    def ids(self, source: str) -> list[int]:
        return self._tokenizer(source).input_ids[:-1]

    @torch.no_grad()
    def log_probabilities(self, source: str, target: str) -> list[float]:
        inputs = self._tokenizer([source], text_target=[target], return_tensors="pt")
        return self._model(**inputs).logits.log_softmax(-1).gather(2, inputs["labels"][..., None]).flatten().tolist()

    def greedy(self, source: str, most_tokens: int) -> list[int]:
        inputs = self._tokenizer([source], return_tensors="pt")
        return self._model.generate(**inputs, num_beams=1, max_new_tokens=most_tokens)[0].tolist()
