"""The tokenizer's interface. One vocabulary serves both sides, and its first four ids are always the special ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from manyheads.config.choice import Configurable

PAD, UNK, BOS, EOS = range(4)
TOKENIZER_FILE = "tokenizer.model"


class Tokenizer(Configurable):
    """It is stored as one file. Text is one line with single spaces, unless the tokenizer `keeps_spacing`."""

    def __init__(self, path: Path, keeps_spacing: bool = False, settings: Any = None) -> None:
        self.path, self.keeps_spacing, self.settings = path, keeps_spacing, settings

    @classmethod
    def learn(
        cls, sentences: Iterable[str], vocab_size: int, tags: Sequence[str], keeps_spacing: bool, settings: Any
    ) -> bytes:
        """The content of its file. Each of `tags` should be one piece."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, path: Path) -> bytes:
        """The content of its file, from one that the user gave as `data.tokenizer`."""
        return path.read_bytes()

    @classmethod
    def with_tags(cls, content: bytes, tags: Sequence[str]) -> bytes:
        """The content of its file with a piece, after all others, for each of these tags that is not one yet."""
        return content

    def __len__(self) -> int:
        raise NotImplementedError

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without an end-of-sentence token. Blank text gives none."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def unknown_words(self, texts: Sequence[str]) -> dict[int, list[str]]:
        """By the place of each text that has any, its words that no pieces spell in full."""
        words = {place: texts[place].split() for place, ids in enumerate(self.encode(texts)) if UNK in ids}
        distinct = list({word for some in words.values() for word in some})
        unknown = {word for word, ids in zip(distinct, self.encode(distinct), strict=True) if UNK in ids}
        return {place: found for place, some in words.items() if (found := [w for w in some if w in unknown])}

    @property
    def tags(self) -> list[str]:
        """Those that it was given a piece for."""
        return []

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.decode([id_]) for id_ in ids]

    def ordinary_pieces(self) -> list[str]:
        """By id, with a blank for each that is no part of a word, such as the special ones."""
        return [""] * (EOS + 1) + self.pieces(range(EOS + 1, len(self)))

    @property
    def ordinary_ids(self) -> list[int]:
        return [id_ for id_, piece in enumerate(self.ordinary_pieces()) if piece]

    @property
    def never_written(self) -> list[int]:
        """The ids that a search may not choose."""
        return [PAD, UNK, BOS]


def with_prefix(prefix: str | None, text: str) -> str:
    """A blank stays a blank."""
    return f"{prefix} {text}" if prefix and text.strip() else text
