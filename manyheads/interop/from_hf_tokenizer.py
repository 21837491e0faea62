"""A model's tokenizer, from the files that transformers keeps it in."""

import base64
import re
import tempfile
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from manyheads.data.tokenizers.bundle import DESCRIPTION, Bundle, Conventions
from manyheads.data.tokenizers.chat import TEMPLATE_FILES
from manyheads.data.tokenizers.hugging_face import read_description, tokens_of
from manyheads.data.tokenizers.sentence_piece import SPACE, parsed_proto, read_proto
from manyheads.errors import UserError
from manyheads.interop.hf_files import read_json
from manyheads.wording import plural

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# The names of each family's SentencePiece models.
_MARIANS = ("source.spm", "target.spm")
_M2M100S = "sentencepiece.bpe.model"
_T5S = "spiece.model"
_SENTINELS = 100
_Tokens = dict[int, str]  # by id


class _Vocabulary(NamedTuple):
    """A tokenizer's files and the tokens that they list."""

    files: dict[str, bytes]  # by name
    tokens: _Tokens
    added: _Tokens  # those that are matched whole, before a text is cut
    models: tuple[str, str] | None  # the SentencePiece files for sources and targets, unless tokenizer.json cuts text


def read_tokenizer(
    folder: Path, rows: int, specials: dict[str, str], is_t5s: bool, rowless: Collection[str] = ()
) -> Bundle:
    """Return the tokenizer in a folder of transformers, for a model with `rows` embeddings.

    `specials` has the usual token of each role. T5's ids are its SentencePiece model's, and others' need not be.
    """
    config = _settings(folder)
    added = _added_tokens(folder)
    if config.get("separate_vocabs"):
        raise UserError(f"{folder} has separate_vocabs=true, and only a model with one vocabulary can be imported")
    files, tokens, added, models = _vocabulary(folder, config, added, is_t5s)
    tokens |= added
    specials = _specials(specials, config, set(tokens.values()))
    if "eos" not in specials:
        raise UserError(f"{folder}: the tokenizer has no end token")
    if beyond := [
        token for id_, token in tokens.items() if id_ >= rows and token not in (specials.get("mask"), *rowless)
    ]:
        raise UserError(
            f"{folder}: the model has no embedding for {plural(len(beyond), 'token')}, such as {beyond[0]!r}. "
            "Was it saved without resize_token_embeddings?"
        )
    marians_tags = [token for token in tokens.values() if re.fullmatch(r">>\S+<<", token)]
    own_tags = _own_tags(files[models[0]]) if models else []
    conventions = Conventions(
        rows=rows,
        vocabulary=[tokens.get(id_) for id_ in range(max(rows, max(tokens) + 1))],
        specials=specials,
        added=list(dict.fromkeys([*added.values(), *marians_tags])),
        sentence_piece=models,
        tags=list(dict.fromkeys([*marians_tags, *own_tags])),
    )
    return Bundle(files, conventions)


def _vocabulary(folder: Path, config: dict[str, Any], added: _Tokens, is_t5s: bool) -> _Vocabulary:
    """Read a tokenizer's files and tokens, in whichever of three forms the folder has them."""
    if (folder / "vocab.json").exists() and any((folder / name).exists() for name in (_MARIANS[0], _M2M100S)):
        return _vocabulary_of_vocab_json(folder, config, added)
    files = _existing(folder, [DESCRIPTION, _M2M100S, _T5S, *_SETTINGS, *TEMPLATE_FILES])
    if is_t5s:
        files[_T5S] = read_proto(folder / _T5S).SerializeToString() if _T5S in files else _from_description(folder)
        if DESCRIPTION not in files:  # which comes first, since the two break ties differently
            return _vocabulary_of_t5(files, added)
    return _vocabulary_of_description(folder, files)


def _vocabulary_of_vocab_json(folder: Path, config: dict[str, Any], added: _Tokens) -> _Vocabulary:
    """Read Marian's or M2M100's form, in which SentencePiece cuts text and vocab.json has the ids."""
    models = _MARIANS if (folder / _MARIANS[0]).exists() else (_M2M100S, _M2M100S)
    tokens = {id_: token for token, id_ in read_json(folder / "vocab.json").items()}
    for name in models:
        read_proto(folder / name)  # refuses one that is missing or damaged
    codes = [token for token in _extra_specials(config) if re.fullmatch(r"__\w+__", token)]
    if not set(codes) <= set(added.values()):
        added = dict(enumerate(codes, len(tokens))) | added
    return _Vocabulary(_existing(folder, [*models, "vocab.json", *_SETTINGS]), tokens, added, models)


def _vocabulary_of_t5(files: dict[str, bytes], added: _Tokens) -> _Vocabulary:
    """Read T5's form, in which SentencePiece has the ids. Sentinels that are listed nowhere follow its pieces."""
    tokens = dict(enumerate(entry.piece for entry in parsed_proto(files[_T5S]).pieces))
    if not any("<extra_id_0>" in token for token in (*tokens.values(), *added.values())):
        added = {len(tokens) + n: f"<extra_id_{_SENTINELS - 1 - n}>" for n in range(_SENTINELS)} | added
    return _Vocabulary(files, tokens, added, (_T5S, _T5S))


def _vocabulary_of_description(folder: Path, files: dict[str, bytes]) -> _Vocabulary:
    """Read the tokens from tokenizer.json, which is made first if the folder has none."""
    with tempfile.TemporaryDirectory() as scratch:
        path = folder / DESCRIPTION if DESCRIPTION in files else _converted(folder, Path(scratch))
        files[DESCRIPTION] = path.read_bytes()
        by_id, listed = tokens_of(read_description(path))
    tokens = {id_: token for id_, token in enumerate(by_id) if token is not None}
    added = {id_: token for id_, token in tokens.items() if token in listed}
    return _Vocabulary(files, tokens, added, None)


def _existing(folder: Path, names: list[str]) -> dict[str, bytes]:
    """Return the content of each of these files that the folder has."""
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def _settings(folder: Path) -> dict[str, Any]:
    """Return the settings of tokenizer_config.json, with the older special_tokens_map.json for those it lacks."""
    config, older = (read_json(folder / name, if_there=True) for name in _SETTINGS[:2])
    return older | {key: value for key, value in config.items() if value}


def _content(token: Any) -> Any:
    """Return a token's text, which a config has either by itself or as the `content` of an object."""
    return token.get("content") if isinstance(token, dict) else token


def _extra_specials(config: dict[str, Any]) -> list[str]:
    """Return the special tokens that have no role, such as language codes."""
    return [*map(_content, config.get("extra_special_tokens") or config.get("additional_special_tokens") or ())]


def _specials(usual: dict[str, str], config: dict[str, Any], known: set[str]) -> dict[str, str]:
    """Return the special tokens by role: the config's, or else the usual ones, if they are `known`.

    A token has one role: GPT-2's end token is not its start and its unknown as well.
    """
    by_role: dict[str, str] = {}
    for role in ("eos", "pad", "unk", "bos", "mask"):
        candidates = (_content(config.get(f"{role}_token")), usual.get(role))
        token = next((candidate for candidate in candidates if candidate in known), None)
        if token and token not in by_role.values():
            by_role[role] = token
    return by_role


def _own_tags(sentence_piece: bytes) -> list[str]:
    """Return the tags in a SentencePiece model. Only one that was trained here has any."""
    pieces = (entry.piece for entry in parsed_proto(sentence_piece).pieces if entry.type == entry.USER_DEFINED)
    return [piece[1:] for piece in pieces if piece.startswith(SPACE) and "<extra_id_" not in piece]


def _added_tokens(folder: Path) -> _Tokens:
    """Return the added tokens by id, from the three places where versions of transformers have kept them."""
    listed, config, described = (
        read_json(folder / name, if_there=True) for name in ("added_tokens.json", "tokenizer_config.json", DESCRIPTION)
    )
    try:
        return (
            {int(id_): token for token, id_ in listed.items()}
            | {int(id_): token["content"] for id_, token in config.get("added_tokens_decoder", {}).items()}
            | {token["id"]: token["content"] for token in described.get("added_tokens", [])}
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{folder}: its added tokens are not listed as transformers lists them") from None


def _converted(folder: Path, scratch: Path) -> Path:
    """Have transformers make a tokenizer.json in `scratch`, and return its path.

    Older folders, such as mBART-50's, have only what tokenizer.json is made from.
    """
    if not any((folder / name).exists() for name in ("vocab.txt", "merges.txt", "tokenizer.model", _M2M100S, _T5S)):
        raise UserError(f"{folder} has no tokenizer: save one there with the tokenizer's save_pretrained")
    if not find_spec("transformers"):
        raise UserError(f"{folder} has no {DESCRIPTION}, and making one needs transformers: pip install transformers")
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.save(str(scratch / DESCRIPTION))
    return scratch / DESCRIPTION


def _from_description(folder: Path) -> bytes:
    """Return a SentencePiece model that is rebuilt from the folder's tokenizer.json.

    transformers 5 saves only `tokenizer.json` of T5, and an export to CTranslate2 has a SentencePiece model.
    """
    described = read_json(folder / DESCRIPTION, if_there=True)
    model = described.get("model") or {}
    normaliser = described.get("normalizer") or {}
    if model.get("type") != "Unigram":
        raise UserError(f"{folder} has neither spiece.model nor a tokenizer.json of the Unigram kind")
    proto = parsed_proto(b"")
    proto.trainer_spec.byte_fallback = bool(model.get("byte_fallback"))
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
