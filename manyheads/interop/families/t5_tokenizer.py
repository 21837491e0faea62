"""T5's tokenizer as one of ours."""

import base64
import json
from pathlib import Path
from typing import Any

from manyheads.data.tokenizers.sentence_piece import adopt_tokenizer, read_proto
from manyheads.errors import UserError
from manyheads.wording import plural

_SENTINELS = 100


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        pass
    raise UserError(f"{path} is not a JSON object")


def t5_tokenizer(folder: Path, rows: int, output: Path) -> list[int | None]:
    """Write a tokenizer with a piece for each of the embedding's rows. Returns each new id's row."""
    described = _if_there(folder / "tokenizer.json")
    own = next((path for name in ("spiece.model", "source.spm") if (path := folder / name).exists()), None)
    output.write_bytes(own.read_bytes() if own else _from_description(described, folder))
    pieces = [piece.piece for piece in read_proto(output).pieces]
    if len(pieces) > rows:
        raise UserError(f"{folder}: the tokenizer has {len(pieces)} pieces, and the model only {rows}")
    added = _added_tokens(folder, described)
    if beyond := [token for id_, token in added.items() if id_ >= rows]:
        raise UserError(
            f"{folder}: the model has no embedding for {plural(len(beyond), 'added token')}, such as {beyond[0]!r}. "
            "Was it saved without resize_token_embeddings?"
        )
    if not described.get("added_tokens") and not any("<extra_id_0>" in piece for piece in (*pieces, *added.values())):
        added = {len(pieces) + n: f"<extra_id_{_SENTINELS - 1 - n}>" for n in range(_SENTINELS)} | added
    extra = [added.get(id_, f"<unused_{id_}>") for id_ in range(len(pieces), rows)]
    if twice := set(extra) & set(pieces):
        raise UserError(f"{folder}: the added token {min(twice)!r} has two ids")
    content, old_ids = adopt_tokenizer(output, extra, added.values())
    output.write_bytes(content)
    return old_ids


def _added_tokens(folder: Path, described: dict[str, Any]) -> dict[int, str]:
    """By id, from the three places where versions of transformers have kept them."""
    listed, config = (_if_there(folder / f"{name}.json") for name in ("added_tokens", "tokenizer_config"))
    try:
        return (
            {int(id_): token for token, id_ in listed.items()}
            | {int(id_): token["content"] for id_, token in config.get("added_tokens_decoder", {}).items()}
            | {token["id"]: token["content"] for token in described.get("added_tokens", [])}
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{folder}: its added tokens are not listed as transformers lists them") from None


def _if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _from_description(described: dict[str, Any], folder: Path) -> bytes:
    """transformers 5 saves only `tokenizer.json`, which holds all that the SentencePiece model did."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, normaliser = described.get("model") or {}, described.get("normalizer") or {}
    if model.get("type") != "Unigram":
        raise UserError(f"{folder} has neither spiece.model nor a tokenizer.json of the Unigram kind")
    proto = ModelProto(trainer_spec={"byte_fallback": bool(model.get("byte_fallback"))})
    special = {token["content"] for token in described.get("added_tokens", [])}
    for piece, score in model["vocab"]:
        kind = {"<unk>": "UNKNOWN", "<pad>": "CONTROL", "</s>": "CONTROL", "<s>": "CONTROL"}.get(piece, "NORMAL")
        if kind == "NORMAL" and piece in special:
            kind = "USER_DEFINED"
        elif proto.trainer_spec.byte_fallback and piece.startswith("<0x"):
            kind = "BYTE"
        proto.pieces.add(piece=piece, score=score, type=kind)
    for step in normaliser.get("normalizers", [normaliser]):
        if step.get("precompiled_charsmap"):
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    return proto.SerializeToString()
