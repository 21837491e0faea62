"""The two ways in which a tokenizer of transformers cuts text. Ids here are its own."""

import os
import re
from collections.abc import Sequence
from typing import Any

import sentencepiece

from manyheads.data.tokenizers.bundle import DESCRIPTION, Bundle
from manyheads.data.tokenizers.sentence_piece import SPACE

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not outlive a fork


class ByDescription:
    """A cutter that runs a tokenizer.json, with the library that it was written for."""

    def __init__(self, bundle: Bundle) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_buffer(bundle.files[DESCRIPTION])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._continuing = getattr(self._tokenizer.model, "continuing_subword_prefix", None)
        self._is_of_bytes = "ByteLevel" in str(self._tokenizer.pre_tokenizer)

    def encode(self, texts: Sequence[str], is_target: bool) -> list[list[int]]:
        """Return the ids of each text, without special tokens. Sources and targets are cut alike."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, text: str, is_target: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's ids, and the range of characters of each."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def tokens_between_texts(self) -> int:
        """Return how many special tokens the tokenizer puts between the two texts of a pair."""
        owners = self._tokenizer.encode("a", "b").sequence_ids
        return owners[owners.index(0) : owners.index(1)].count(None)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that these ids spell, special tokens included."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)  # T5 writes its sentinels

    def as_piece(self, token: str) -> str:
        """Return a token as SentencePiece would write it, with a mark where a word begins."""
        if self._continuing:
            return token.removeprefix(self._continuing) if token.startswith(self._continuing) else SPACE + token
        return token.replace("\u0120", SPACE) if self._is_of_bytes else token


class BySentencePiece:
    """A cutter with a SentencePiece model for each side, whose pieces are looked up in one vocabulary."""

    def __init__(self, bundle: Bundle) -> None:
        conventions = bundle.conventions
        self._ids = bundle.hf_ids
        contents = (bundle.files[name] for name in conventions.sentence_piece or ())
        self._models = [sentencepiece.SentencePieceProcessor(model_proto=content) for content in contents]
        self._tokens = conventions.vocabulary
        self._unknown = self._ids[conventions.specials["unk"]]
        self._added = {*conventions.added} - {*conventions.specials.values()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._any_added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, texts: Sequence[str], is_target: bool) -> list[list[int]]:
        """Return the ids of each text, cut at its added tokens and then by the model of its side."""
        model = self._models[1 if is_target else 0]

        def cut(part: str) -> list[str]:
            return [part] if part in self._added else model.encode(part.strip(), out_type=str)

        return [
            [self._ids.get(piece, self._unknown) for part in self._any_added.split(text) for piece in cut(part)]
            for text in texts
        ]

    def encode_with_offsets(self, text: str, is_target: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's ids, and the range of characters of each."""
        model = self._models[1 if is_target else 0]
        ids = []
        offsets = []
        done = 0
        for part in self._any_added.split(text):
            if part in self._added:
                ids.append(self._ids[part])
                offsets.append((done, done + len(part)))
            else:
                encoded: Any = model.encode(part, return_type="offset_mapping")
                ids += [self._ids.get(piece, self._unknown) for piece in model.id_to_piece(encoded["ids"])]
                offsets += [(done + start, done + stop) for start, stop in encoded["offsets"]]
            done += len(part)
        return ids, offsets

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that these ids spell, by the target's model."""
        pieces = [piece for id_ in ids if (piece := self._tokens[id_])]
        return self._models[1].decode(pieces).replace(SPACE, " ") if pieces else ""

    def as_piece(self, token: str) -> str:
        """Return the token itself, which is a piece of SentencePiece already."""
        return token
