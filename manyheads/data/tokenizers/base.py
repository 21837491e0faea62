"""The tokenizer's interface. One vocabulary serves both sides, and its first four ids are the special ones.

Only an imported model may lack one of the first three. An ordinary piece then has that id.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from manyheads.config.choice import Configurable

if TYPE_CHECKING:
    from manyheads.config.resolved import DataSpec

PAD, UNK, BOS, EOS = range(4)
START_TOKENS = {"bos": BOS, "pad": PAD, "eos": EOS}  # by `model.start_token`
TOKENIZER_FILE = "tokenizer.model"


class Frame(NamedTuple):
    """The tokens around a sentence's own, such as BERT's first one or a language's code."""

    before: tuple[int, ...] = ()
    end: tuple[int, ...] = (EOS,)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.end)


class Tokenizer(Configurable):
    """It is stored as one file. Text is one line with single spaces, unless the tokenizer `keeps_spacing`."""

    has_unknown = True
    mask = PAD  # tokens are packed, so nothing else uses it

    def __init__(self, path: Path, keeps_spacing: bool = False, settings: Any = None) -> None:
        self.path, self.keeps_spacing, self.settings = path, keeps_spacing, settings

    @classmethod
    def learn(
        cls, sentences: Iterable[str], vocab_size: int, tags: Sequence[str], keeps_spacing: bool, settings: Any
    ) -> bytes:
        """The content of its file. Each of `tags` should be one piece."""
        raise NotImplementedError

    @classmethod
    def learn_for(cls, data: "DataSpec", sample: Callable[[], Iterable[str]]) -> bytes:
        """Call `learn` as the config asks. Each call of `sample` gives the same sentences."""
        return cls.learn(sample(), data.vocab_size, data.tags, data.task.cls.keeps_spacing, data.vocab_type.settings)

    @classmethod
    def adopt(cls, path: Path) -> bytes:
        """The content of its file, from one that the user gave as `data.tokenizer`."""
        return path.read_bytes()

    @classmethod
    def with_tags(cls, content: bytes, tags: Sequence[str]) -> bytes:
        """The content of its file with a piece, after all others, for each of these tags that is not one yet."""
        return content

    def with_characters(self, characters: Sequence[str]) -> bytes | None:
        """Return the content of its file with a piece for each of these after all others, if it can have them."""
        return None

    def __len__(self) -> int:
        raise NotImplementedError

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without an end-of-sentence token. Blank text gives none."""
        raise NotImplementedError

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode(texts)

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Each as it would be within a sentence."""
        return self.encode(words)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Each id's characters in the text. By default they are those of its whole word."""
        words = list(re.finditer(r"\S+", text))
        encoded = self.encode_words([word[0] for word in words])
        return [id_ for ids in encoded for id_ in ids], [
            w.span() for w, ids in zip(words, encoded, strict=True) for _ in ids
        ]

    @property
    def separator(self) -> tuple[int, ...]:
        """Between the two texts of a pair."""
        return (EOS,)

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def unknown_words(self, texts: Sequence[str], are_targets: bool = False) -> dict[int, list[str]]:
        """By the place of each text that has any, its words that no pieces spell in full."""
        if not self.has_unknown:
            return {}
        encode = self.encode_targets if are_targets else self.encode
        words = {place: texts[place].split() for place, ids in enumerate(encode(texts)) if UNK in ids}
        distinct = list({word for some in words.values() for word in some})
        unknown = {word for word, ids in zip(distinct, encode(distinct), strict=True) if UNK in ids}
        return {place: found for place, some in words.items() if (found := [w for w in some if w in unknown])}

    @property
    def tags(self) -> list[str]:
        """Those that it was given a piece for."""
        return []

    @property
    def added_tokens(self) -> dict[str, int]:
        """With their ids. Text is first cut at these, and each part between them is then encoded by itself."""
        return {}

    @property
    def languages(self) -> list[str]:
        """The codes, if its frames name the language of each side."""
        return []

    @property
    def some_languages(self) -> tuple[str | None, str | None]:
        """For work in which any will do."""
        return (self.languages[0], self.languages[-1]) if self.languages else (None, None)

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        """With the frames of these languages."""
        return self

    def frame(self, side: str) -> Frame:
        """Of a `source` or a `target`."""
        return Frame()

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
