"""The two ways in which a tokenizer of transformers cuts text. Ids here are its own."""

import os
import re
from collections.abc import Sequence

import sentencepiece

from manyheads.data.tokenizers.bundle import DESCRIPTION, Bundle
from manyheads.data.tokenizers.sentence_piece import SPACE

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not outlive a fork


class ByDescription:
    """tokenizer.json, by the library that it was written for."""

    def __init__(self, bundle: Bundle) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_buffer(bundle.files[DESCRIPTION])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._continuing = getattr(self._tokenizer.model, "continuing_subword_prefix", None)
        self._is_of_bytes = "ByteLevel" in str(self._tokenizer.pre_tokenizer)

    def encode(self, texts: Sequence[str], is_target: bool) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def tokens_between_texts(self) -> int:
        owners = self._tokenizer.encode("a", "b").sequence_ids
        return owners[owners.index(0) : owners.index(1)].count(None)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)  # T5 writes its sentinels

    def as_piece(self, token: str) -> str:
        """As SentencePiece would write it, with a mark where a word begins."""
        if self._continuing:
            return token.removeprefix(self._continuing) if token.startswith(self._continuing) else SPACE + token
        return token.replace("\u0120", SPACE) if self._is_of_bytes else token


class BySentencePiece:
    """A model for each side, whose pieces are looked up in one vocabulary."""

    def __init__(self, bundle: Bundle) -> None:
        conventions, self._ids = bundle.conventions, bundle.their_ids
        contents = (bundle.files[name] for name in conventions.sentence_piece or ())
        self._models = [sentencepiece.SentencePieceProcessor(model_proto=content) for content in contents]
        self._tokens, self._unknown = conventions.vocabulary, self._ids[conventions.specials["unk"]]
        self._added = {*conventions.added} - {*conventions.specials.values()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._any_added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, texts: Sequence[str], is_target: bool) -> list[list[int]]:
        def cut(part: str) -> list[str]:
            return [part] if part in self._added else self._models[is_target].encode(part.strip(), out_type=str)

        return [
            [self._ids.get(piece, self._unknown) for part in self._any_added.split(text) for piece in cut(part)]
            for text in texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [piece for id_ in ids if (piece := self._tokens[id_])]
        return self._models[1].decode(pieces).replace(SPACE, " ") if pieces else ""

    def as_piece(self, token: str) -> str:
        return token
