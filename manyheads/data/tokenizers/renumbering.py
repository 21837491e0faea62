"""The files of a tokenizer of transformers, rewritten for another vocabulary. Each kind keeps ids in its own way."""

import json
from typing import Any

from manyheads.data.tokenizers.sentence_piece import parsed_proto

_Ids = dict[str, int]


def renumbered(files: dict[str, bytes], vocabulary: list[str], added: dict[str, bool]) -> dict[str, bytes]:
    """Return a tokenizer's files, rewritten so that its tokens are those of `vocabulary`, with those ids.

    `added` has the tokens that are new, and whether each is a special one.
    """
    ids = {token: id_ for id_, token in enumerate(vocabulary)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    new: list[dict[str, Any]] = [
        {"content": token, **flags, "special": is_special} for token, is_special in added.items()
    ]
    texts = {name: json.loads(content) for name, content in files.items() if name.endswith(".json")}
    config = texts.setdefault("tokenizer_config.json", {})
    listed = [*config.get("added_tokens_decoder", {}).values()]
    legacy_added = texts.pop("added_tokens.json", {})
    if not listed:
        listed = [{"content": token, **flags} for token in legacy_added]
    if described := texts.get("tokenizer.json"):
        tokens = [token | {"id": ids[token["content"]]} for token in [*described["added_tokens"], *new]]
        described |= {"added_tokens": sorted(tokens, key=lambda token: token["id"]), "padding": None}
        _renumber_model(described["model"], ids)
        _renumber_frames(described.get("post_processor") or {}, ids)
        listed = [{key: value for key, value in token.items() if key != "id"} for token in tokens]
    by_id = {ids[token["content"]]: token for token in [*listed, *new]}
    config["added_tokens_decoder"] = dict(sorted(by_id.items()))
    if "vocab.json" in texts:  # Marian's has every token, and M2M100's stops before the languages
        known = texts["vocab.json"].keys() | (added if "source.spm" in files else {})
        texts["vocab.json"] = {token: id_ for token, id_ in ids.items() if token in known}
    models = {name: _with_only(content, ids) for name, content in files.items() if name.endswith((".model", ".spm"))}
    others = {name: content for name, content in files.items() if not name.endswith(".json")}
    return others | models | {name: json.dumps(content, ensure_ascii=False).encode() for name, content in texts.items()}


def _renumber_model(model: dict[str, Any], ids: _Ids) -> None:
    """Change the `model` of a tokenizer.json in place to these ids, dropping the tokens and merges that have none."""
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # Unigram
        model["vocab"] = [entry for entry in vocabulary if entry[0] in ids]
        model["unk_id"] = None if model.get("unk_id") is None else ids[vocabulary[model["unk_id"]][0]]
        return
    model["vocab"] = {token: ids[token] for token in vocabulary if token in ids}
    if "merges" in model:
        pairs = ((merge, merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"])
        model["merges"] = [merge for merge, pair in pairs if {*pair, "".join(pair)} <= ids.keys()]


def _renumber_frames(processor: dict[str, Any], ids: _Ids) -> None:
    """Change the ids of the special tokens in a tokenizer.json's `post_processor`, in place."""
    for inner in processor.get("processors", ()):
        _renumber_frames(inner, ids)
    for entry in processor.get("special_tokens", {}).values():
        entry["ids"] = [ids[token] for token in entry["tokens"]]
    for key in {"cls", "sep"} & processor.keys():
        processor[key][1] = ids[processor[key][0]]


def _with_only(sentence_piece: bytes, ids: _Ids) -> bytes:
    """Return a SentencePiece model without the ordinary pieces that `ids` lacks.

    It then cuts no text into a piece that has no row.
    """
    proto = parsed_proto(sentence_piece)
    kept = [entry for entry in parsed_proto(sentence_piece).pieces if entry.piece in ids or entry.type != entry.NORMAL]
    del proto.pieces[:]
    proto.pieces.extend(kept)
    return proto.SerializeToString()
