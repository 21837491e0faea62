"""A model's tokenizer, in files that the other library reads."""

import json
import sys
import tempfile
from typing import Any

import sentencepiece

from manyheads.checkpoint.model_folder import ModelCard
from manyheads.data.tokenizers.base import BOS, EOS, PAD, UNK, Tokenizer
from manyheads.data.tokenizers.bundle import DESCRIPTION, ROLES
from manyheads.data.tokenizers.hugging_face import HuggingFace
from manyheads.data.tokenizers.sentence_piece import SentencePiece, read_proto
from manyheads.interop.families.remote_code import TOKENIZATION

_CONFIG = "tokenizer_config.json"


def special_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the other library's ids of the special tokens, by role."""
    if not isinstance(tokenizer, HuggingFace):
        return {role: id_ for id_, role in enumerate(ROLES)}
    return {role: tokenizer.bundle.hf_ids[token] for role, token in tokenizer.bundle.conventions.specials.items()}


def tokenizer_files(tokenizer: Tokenizer, card: ModelCard, has_own_class: bool) -> dict[str, bytes]:
    """Return the content of the tokenizer's files for transformers, by name.

    A SentencePiece model that was trained here is run by Marian's tokenizer, or else by a class of its own.
    """
    if isinstance(tokenizer, HuggingFace):
        return _handed_back(tokenizer, card)
    assert isinstance(tokenizer, SentencePiece)
    pieces = tokenizer.pieces(range(len(tokenizer)))
    content = standalone(tokenizer)
    added = {
        n: {"content": token, "special": False, "normalized": False} for token, n in tokenizer.added_tokens.items()
    }
    config: dict[str, Any] = {
        f"{role}_token": pieces[id_] for role, id_ in {"pad": PAD, "unk": UNK, "eos": EOS}.items()
    }
    config |= {"model_max_length": card.model.max_positions, "clean_up_tokenization_spaces": False}
    config |= {"added_tokens_decoder": {} if tokenizer.keeps_spacing else added}
    if has_own_class:
        config |= {"auto_map": {"AutoTokenizer": [f"{TOKENIZATION}.ManyheadsTokenizer", None]}}
        config |= {"tokenizer_class": "ManyheadsTokenizer", "continues": not card.model.encoder_layers}
        return {_CONFIG: _json(config | {"bos_token": pieces[BOS], "mask_token": pieces[PAD]}), "spiece.model": content}
    vocabulary = _language_codes(tokenizer) | {piece: id_ for id_, piece in enumerate(pieces)}
    files = {_CONFIG: _json(config | {"tokenizer_class": "MarianTokenizer"}), "vocab.json": _json(vocabulary)}
    return files | {"source.spm": content, "target.spm": content}


def _handed_back(tokenizer: HuggingFace, card: ModelCard) -> dict[str, bytes]:
    """Return the files that a tokenizer came with, changed to name the model's languages and to frame its prompts."""
    bundle = tokenizer.bundle
    origin = card.model.origin
    files = dict(bundle.files)
    config = bundle.json(_CONFIG)
    if tokenizer.languages and card.source_lang and card.target_lang:
        bound = tokenizer.between(card.source_lang, card.target_lang)
        codes = dict(zip(("src_lang", "tgt_lang"), (code.strip("_") for code in bound.codes if code), strict=True))
        if not set(bound.codes) & set(bundle.conventions.new_languages):
            config |= codes
    if origin is None and not card.model.encoder_layers:  # a prompt has a start token, and no end
        from tokenizers import Tokenizer as Described
        from tokenizers.processors import TemplateProcessing

        described = Described.from_buffer(files[DESCRIPTION])
        first = bundle.conventions.specials["bos"]
        described.post_processor = TemplateProcessing([first, "$A"], special_tokens=[(first, bundle.hf_ids[first])])
        files[DESCRIPTION] = described.to_str().encode()
    return files | {_CONFIG: _json(config)}


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()


def _language_codes(tokenizer: SentencePiece) -> dict[str, int]:
    """Return the id of each tag of the form `>>de<<`.

    Marian's tokenizer takes a `>>de<<` off the front of a text, and looks it up as it stands.
    """
    codes = [tag for tag in tokenizer.tags if tag.startswith(">>") and tag.endswith("<<")]
    return {code: ids[-1] for code, ids in zip(codes, tokenizer.encode(codes), strict=True)}


def standalone(tokenizer: SentencePiece) -> bytes:
    """Return the SentencePiece model as a file's content, changed to treat white space by itself as manyheads does.

    Unless spacing is kept, that takes a rule to make all white space a space, which manyheads does outside
    SentencePiece.
    """
    proto = read_proto(tokenizer.path)
    if tokenizer.keeps_spacing:
        proto.normalizer_spec.remove_extra_whitespaces = False
    elif not proto.normalizer_spec.precompiled_charsmap:
        spaces = [code for code in range(sys.maxunicode) if chr(code).isspace() and code != ord(" ")]
        with tempfile.NamedTemporaryFile("w") as rules:
            rules.write("".join(f"{code:X}\t20\n" for code in spaces))
            rules.flush()
            sentencepiece.set_min_log_level(2)
            rule = sentencepiece.SentencePieceNormalizer(rule_tsv=rules.name).serialized_model_proto()
        proto.normalizer_spec.precompiled_charsmap = type(proto).FromString(rule).normalizer_spec.precompiled_charsmap
    return proto.SerializeToString()
