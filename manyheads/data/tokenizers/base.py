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
    """The base class of tokenizers, which turn text into ids and back.

    It is stored as one file. Text is one line with single spaces, unless the tokenizer `keeps_spacing`.
    """

    has_unknown = True
    mask = PAD  # tokens are packed, so nothing else uses it

    def __init__(self, path: Path, keeps_spacing: bool = False, settings: Any = None) -> None:
        self.path = path
        self.keeps_spacing = keeps_spacing
        self.settings = settings

    @classmethod
    def learn(
        cls, sentences: Iterable[str], vocab_size: int, tags: Sequence[str], keeps_spacing: bool, settings: Any
    ) -> bytes:
        """Learn a vocabulary from sentences, and return the content of its file. Each of `tags` should be one piece."""
        raise NotImplementedError

    @classmethod
    def learn_for(cls, data: "DataSpec", sample: Callable[[], Iterable[str]]) -> bytes:
        """Call `learn` as the config asks. Each call of `sample` gives the same sentences."""
        return cls.learn(sample(), data.vocab_size, data.tags, data.task.cls.keeps_spacing, data.vocab_type.settings)

    @classmethod
    def adopt(cls, path: Path) -> bytes:
        """Return the content of the file to store, made from one that the user gave as `data.tokenizer`."""
        return path.read_bytes()

    @classmethod
    def with_tags(cls, content: bytes, tags: Sequence[str]) -> bytes:
        """Return a tokenizer file's content with a piece, after all others, for each tag that is not one yet.

        By default none is added.
        """
        return content

    def with_characters(self, characters: Sequence[str]) -> bytes | None:
        """Return the content of its file with a piece for each of these after all others, if it can have them."""
        return None

    def __len__(self) -> int:
        raise NotImplementedError

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, without a frame or an end-of-sentence token. Blank text gives none."""
        raise NotImplementedError

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Return ids as `encode` does, for targets, which some tokenizers cut in another way."""
        return self.encode(texts)

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Return the ids of each word, as it would be cut within a sentence."""
        return self.encode(words)

    def encode_with_offsets(self, text: str, is_target: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's ids, and the range of characters of each. By default that is the range of its whole word."""
        words = list(re.finditer(r"\S+", text))
        encoded = self.encode_words([word[0] for word in words])
        offsets = [word.span() for word, ids in zip(words, encoded, strict=True) for _ in ids]
        return [id_ for ids in encoded for id_ in ids], offsets

    @property
    def separator(self) -> tuple[int, ...]:
        """The ids that go between the two texts of a pair."""
        return (EOS,)

    def as_context(self, text: str) -> str:
        """Return an earlier sentence as it is to be encoded for a context."""
        return text

    def with_context(self, ids: list[int], earlier: list[list[int]], most: int) -> list[int]:
        """Return a source's ids with at most `most` more for the `earlier` texts, of which the nearest comes first.

        They follow the source, each behind an end token. So its own tokens keep the places that they have alone.
        """
        return ids + [id_ for text in earlier for id_ in (EOS, *text)][:most]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that these ids spell."""
        raise NotImplementedError

    def spelling(self, ids: Sequence[int]) -> str:
        """Return a source's text as a reward is given it. That of a conversation has the marks of its turns."""
        return self.decode(ids)

    def unknown_words(self, texts: Sequence[str], are_targets: bool = False) -> dict[int, list[str]]:
        """Return the words that no pieces spell in full, by the index of each text that has any."""
        if not self.has_unknown:
            return {}
        encode = self.encode_targets if are_targets else self.encode
        words = {place: texts[place].split() for place, ids in enumerate(encode(texts)) if UNK in ids}
        distinct = list({word for text_words in words.values() for word in text_words})
        unknown = {word for word, ids in zip(distinct, encode(distinct), strict=True) if UNK in ids}
        by_place = {}
        for place, text_words in words.items():
            if unknown_in_text := [word for word in text_words if word in unknown]:
                by_place[place] = unknown_in_text
        return by_place

    @property
    def tags(self) -> list[str]:
        """The tags that this tokenizer was given a piece for."""
        return []

    @property
    def added_tokens(self) -> dict[str, int]:
        """The added tokens, with their ids. Text is first cut at these, and each part between is encoded by itself."""
        return {}

    @property
    def languages(self) -> list[str]:
        """The codes of its languages, if its frames name the language of each side."""
        return []

    @property
    def some_languages(self) -> tuple[str | None, str | None]:
        """A source and a target language that it knows, for work in which any will do. Both are None if it has none."""
        return (self.languages[0], self.languages[-1]) if self.languages else (None, None)

    @property
    def unprompted(self) -> "Tokenizer":
        """The tokenizer without any prompt that it puts around each source."""
        return self

    def between(self, source_lang: str | None, target_lang: str | None) -> Self:
        """Return a tokenizer whose frames name these languages. If frames name no language, that is this one."""
        return self

    def frame(self, side: str) -> Frame:
        """Return the special tokens around a sentence of this side, which is `source` or `target`."""
        return Frame()

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the piece of the vocabulary that each id stands for."""
        return [self.decode([id_]) for id_ in ids]

    def ordinary_pieces(self) -> list[str]:
        """Return all pieces by id, with a blank for each that is no part of a word, such as the special ones."""
        return [""] * (EOS + 1) + self.pieces(range(EOS + 1, len(self)))

    @property
    def ordinary_ids(self) -> list[int]:
        """The ids of the pieces that are parts of words."""
        return [id_ for id_, piece in enumerate(self.ordinary_pieces()) if piece]

    @property
    def never_written(self) -> list[int]:
        """The ids that a search may not choose."""
        return [PAD, UNK, BOS]


def with_prefix(prefix: str | None, text: str) -> str:
    """Return the text after the prefix, if there is one, and a space. A blank stays a blank."""
    return f"{prefix} {text}" if prefix and text.strip() else text
