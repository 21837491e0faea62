"""A tokenizer of transformers: an imported model's, or a tokenizer.json. Our ids are its own in another order."""

import copy
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from zipfile import is_zipfile

from manyheads.data.corpora.languages import code_for
from manyheads.data.corpora.text import single_spaced
from manyheads.data.tokenizers.base import EOS, PAD, UNK, Frame, Tokenizer
from manyheads.data.tokenizers.bundle import DESCRIPTION, LANGUAGE, ROLES, Bundle, Conventions
from manyheads.data.tokenizers.characters import with_characters
from manyheads.data.tokenizers.cutters import ByDescription, BySentencePiece
from manyheads.errors import UserError

_USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "[CLS]", "<bos>"),
    "eos": ("</s>", "[SEP]", "<eos>", "<|endoftext|>"),
}


class HuggingFace(Tokenizer):
    """A tokenizer of transformers, stored as a `Bundle`, with its ids reordered so that the special ones come first."""

    def __init__(self, path: Path, keeps_spacing: bool = False, settings: Any = None) -> None:
        super().__init__(path, keeps_spacing, settings)
        self.bundle = Bundle.read(path)
        self._conventions = self.bundle.conventions
        self._to_hf_id = self.bundle.order
        self._from_hf_id = [UNK] * len(self._conventions.vocabulary)  # so for a token that has no row
        for id_, hf_id in enumerate(self._to_hf_id):
            self._from_hf_id[hf_id] = id_
        self.codes: tuple[str | None, ...] = (None, None)
        self._cutters: list[ByDescription | BySentencePiece] = []  # made at its first use, and shared with copies
        specials = self._conventions.specials
        self.has_unknown = "unk" in specials
        self.mask = self._id(specials["mask"]) if "mask" in specials else PAD
        self._not_text = {self._id(token) for token in (*specials.values(), *self.languages)}

    @classmethod
    def learn(
        cls, sentences: Iterable[str], vocab_size: int, tags: Sequence[str], keeps_spacing: bool, settings: Any
    ) -> bytes:
        raise UserError("data.vocab_type=huggingface is not learnt: give its tokenizer.json as data.tokenizer")

    @classmethod
    def adopt(cls, path: Path) -> bytes:
        """Return the content of a bundle, from a bundle or a tokenizer.json.

        A tokenizer.json gains those of the four special tokens that it lacks.
        """
        if is_zipfile(path):
            return Bundle.read(path).content()
        from tokenizers import AddedToken, processors

        tokenizer = read_description(path)
        known = tokenizer.get_vocab()
        specials = {}
        for role, names in _USUAL_NAMES.items():
            specials[role] = next((name for name in names if name in known), names[0])
        tokenizer.add_special_tokens([AddedToken(token, special=True) for token in specials.values()])
        end = (specials["eos"], tokenizer.token_to_id(specials["eos"]))
        tokenizer.post_processor = processors.TemplateProcessing(single=["$A", end[0]], special_tokens=[end])
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        config |= {f"{role}_token": token for role, token in specials.items()}
        files = {DESCRIPTION: tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
        vocabulary, added = tokens_of(tokenizer)
        conventions = Conventions(
            rows=len(vocabulary), vocabulary=vocabulary, specials=specials, added=added, suppressed=[specials["bos"]]
        )
        return Bundle(files, conventions).content()

    @classmethod
    def with_tags(cls, content: bytes, tags: Sequence[str]) -> bytes:
        bundle = Bundle.read(content)
        new = [tag for tag in tags if tag not in bundle.conventions.tags]
        return bundle.extended(tags=new).content() if new else content

    def with_characters(self, characters: Sequence[str]) -> bytes | None:
        bundle = with_characters(self.bundle, characters)
        return bundle.content() if bundle else None

    def __len__(self) -> int:
        return len(self._to_hf_id)

    @property
    def _cutter(self) -> ByDescription | BySentencePiece:
        """The object that cuts text into the ids of transformers. It is made at its first use."""
        if not self._cutters:
            cutter_class = BySentencePiece if self._conventions.sentence_piece else ByDescription
            self._cutters.append(cutter_class(self.bundle))
        return self._cutters[0]

    def _id(self, token: str) -> int:
        """Return a token's id in this package's numbering."""
        return self._from_hf_id[self.bundle.hf_ids[token]]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, is_target=False)

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, is_target=True)

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        return self.encode([f" {word}" for word in words])

    def encode_with_offsets(self, text: str, is_target: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        ids, offsets = self._cutter.encode_with_offsets(text, is_target)
        return [self._from_hf_id[id_] for id_ in ids], offsets

    @cached_property
    def separator(self) -> tuple[int, ...]:
        """The end tokens that go between the two texts of a pair. RoBERTa and BART have two there."""
        count = self._cutter.tokens_between_texts() if isinstance(self._cutter, ByDescription) else 1
        return (EOS,) * max(count, 1)

    def _encode(self, texts: Sequence[str], is_target: bool) -> list[list[int]]:
        texts = [text if self.keeps_spacing or text.strip() else "" for text in texts]
        return [[self._from_hf_id[hf_id] for hf_id in hf_ids] for hf_ids in self._cutter.encode(texts, is_target)]

    def decode(self, ids: Sequence[int]) -> str:
        text = self._cutter.decode([self._to_hf_id[id_] for id_ in ids if id_ not in self._not_text])
        return text if self.keeps_spacing else single_spaced(text)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        hf_ids = (self._to_hf_id[id_] for id_ in ids)
        return [self._conventions.vocabulary[hf_id] or f"<unused_{hf_id}>" for hf_id in hf_ids]

    def ordinary_pieces(self) -> list[str]:
        not_ordinary = {*self._conventions.specials.values(), *self._conventions.added}
        pieces = []
        for hf_id in self._to_hf_id:
            token = self._conventions.vocabulary[hf_id]
            if token is None or token in not_ordinary or re.fullmatch("<0x..>", token):
                pieces.append("")
            else:
                pieces.append(self._cutter.as_piece(token))
        return pieces

    @property
    def tags(self) -> list[str]:
        return self._conventions.tags

    @property
    def added_tokens(self) -> dict[str, int]:
        added = {token: self._id(token) for token in self._conventions.added}
        return {token: id_ for token, id_ in added.items() if id_ not in self._not_text}

    @cached_property
    def never_written(self) -> list[int]:
        ids = {self._id(token) for token in self._conventions.suppressed}
        if ROLES[PAD] in self._conventions.specials:
            ids.add(PAD)
        return sorted(ids)

    @property
    def languages(self) -> list[str]:
        return self._conventions.languages

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        if not self.languages:
            return self
        bound = copy.copy(self)
        sides = zip((source_lang, target_lang), self.codes, strict=True)
        # A script that the model lacks is refused as a run or a translation begins. A stored run may have one.
        bound.codes = tuple(
            code_for(lang, self.languages, "language", in_any_script=True) if lang else code for lang, code in sides
        )
        return bound

    def frame(self, side: str) -> Frame:
        number = ("source", "target").index(side)
        parts = (self._conventions.before[number], self._conventions.after)
        code = self.codes[number]
        if code is None and any(LANGUAGE in part for part in parts):
            raise UserError(
                f"this model has {len(self.languages)} languages, and needs to be told the {side}'s: "
                f"give {('--from', '--to')[number]}, or {side}_lang"
            )

        def ids_of(tokens: list[str]) -> tuple[int, ...]:
            return tuple(self._id(code if code and token == LANGUAGE else token) for token in tokens)

        before, after = parts
        if side == "source" and not self._conventions.source_has_end:
            return Frame(ids_of(before), ())
        return Frame(ids_of(before), (EOS, *ids_of(after)))


def read_description(path: Path) -> Any:
    """Return the `tokenizers.Tokenizer` that a tokenizer.json describes, or refuse the file."""
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # it raises no narrower kind
        raise UserError(f"cannot read {path} as a tokenizer.json: {error}") from None


def tokens_of(tokenizer: Any) -> tuple[list[str | None], list[str]]:
    """Return a `tokenizers.Tokenizer`'s tokens by id, with None in any gap, and then its added tokens."""
    count = max(tokenizer.get_vocab().values()) + 1
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    return [tokenizer.id_to_token(id_) for id_ in range(count)], added
