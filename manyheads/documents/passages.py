"""A stretch of a file as text to translate and all that must come through, which can write itself out again.

A `Passage` is a row of pieces: the file's own characters, and `Text`s. A `Text` is a `Segment` in the file's spelling.
A `Segment` is the unit of translation: words, and the `Code`s among them. A code may hold further pieces, as an image
holds its description. Whatever has not changed is written exactly as it was read.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby

# Unicode reserves these two for a program's own use. Within a segment, they enclose the number of a code of the file's.
SLOT_START = "\ufdd0"
SLOT_END = "\ufdd1"
_SLOT = re.compile(f"{SLOT_START}([0-9]+){SLOT_END}")


class Kind(Enum):
    """What a code is to the sentence around it."""

    WORD = auto()  # it stands where a word would, as a placeholder does
    OPEN = auto()  # with its CLOSE, it encloses some words
    CLOSE = auto()
    POINT = auto()  # it lies between words, and is no part of the sentence
    SPACE = auto()  # it parts two words, as a line break within a sentence does
    BREAK = auto()  # it ends the sentence


@dataclass(frozen=True, eq=False)
class Code:
    """Something among the words that is not translated, and must come through."""

    kind: Kind
    content: "Piece"
    name: str = ""  # which an OPEN shares with its CLOSE
    is_ordered: bool = False  # it is an argument that a program knows only by its place among the others

    @property
    def text(self) -> str:
        """Its content, with nothing in it translated."""
        return original_of(self.content)


Part = str | Code
# Spells some parts, whose codes hold plain strings. It returns None if they cannot be written safely.
Writer = Callable[[list[Part]], str | None]


@dataclass
class Translations:
    """The parts of each segment in the other language."""

    parts: dict["Segment", list[Part]] = field(default_factory=dict)
    refused: set["Segment"] = field(default_factory=set)  # those that had to be written as they were


@dataclass(frozen=True, eq=False)
class Segment:
    """Some words, with the codes among them. Each OPEN has its CLOSE, and the pairs nest."""

    parts: Sequence[Part]
    original: str
    write: Writer

    def segments(self) -> Iterator["Segment"]:
        """Yield this segment, and then those within its codes."""
        yield self
        yield from _segments_in(part.content for part in self.parts if isinstance(part, Code))

    def written(self, translations: Translations) -> str:
        """Return the translation as a string."""
        parts = [_filled(part, translations) for part in joined_text(translations.parts.get(self, self.parts))]
        if list(map(text_of, parts)) == list(map(text_of, self.parts)):
            return self.original
        return _or_original(self.write(parts), self, self.original, translations)


@dataclass(frozen=True, eq=False)
class Text:
    """A segment as a file spells it, with that file's escapes and its own codes, for which the segment has slots."""

    segment: Segment
    codes: Sequence[Code]
    original: str
    write: Writer

    def segments(self) -> Iterator[Segment]:
        """Yield its segment and all within it."""
        yield from self.segment.segments()
        yield from _segments_in(code.content for code in self.codes)

    def written(self, translations: Translations) -> str:
        """Return the translation in the file's spelling."""
        string = self.segment.written(translations)
        codes = [_filled(code, translations) for code in self.codes]
        if string == self.segment.original and list(map(text_of, codes)) == list(map(text_of, self.codes)):
            return self.original
        pieces = _SLOT.split(string)  # text and numbers in turn
        parts = [codes[int(piece)] if place % 2 else piece for place, piece in enumerate(pieces)]
        return _or_original(self.write(joined_text(parts)), self.segment, self.original, translations)

    def shown(self, string: str) -> str:
        """Return some of its segment's characters with the file's codes in place of their slots."""
        return _SLOT.sub(lambda slot: self.codes[int(slot[1])].text, string)


@dataclass(frozen=True, eq=False)
class Passage:
    """A stretch of a file, or the content of a code: characters that stay, and the pieces to translate between them."""

    pieces: Sequence["Piece"]
    line: int = 1  # of its file, on which its first text lies

    @cached_property
    def original(self) -> str:
        """What it writes if nothing is translated."""
        return "".join(map(original_of, self.pieces))

    def texts(self) -> Iterator[Text]:
        """Yield its texts, but not those within their codes."""
        for piece in self.pieces:
            if isinstance(piece, Passage):
                yield from piece.texts()
            elif isinstance(piece, Text):
                yield piece

    def segments(self) -> Iterator[Segment]:
        """Yield all the segments within it."""
        return _segments_in(self.pieces)

    def written(self, translations: Translations) -> str:
        """Return the passage with its segments translated."""
        return "".join(piece if isinstance(piece, str) else piece.written(translations) for piece in self.pieces)


Piece = str | Segment | Text | Passage


def original_of(piece: Piece) -> str:
    """Return what a piece writes if nothing is translated."""
    return piece if isinstance(piece, str) else piece.original


def text_of(part: Part) -> str:
    """Return a part's characters, with nothing in it translated."""
    return part if isinstance(part, str) else part.text


def as_plain_text(parts: Iterable[Part]) -> str:
    """Spell some parts for a file that has no escapes."""
    return "".join(map(text_of, parts))


def slot_of(number: int) -> str:
    """Return what stands in a segment for the file's code of this number."""
    return f"{SLOT_START}{number}{SLOT_END}"


def joined_text(parts: Iterable[Part]) -> list[Part]:
    """Return the parts with neighbouring strings as one, and with no empty string."""
    joined: list[Part] = []
    for is_text, run in groupby((part for part in parts if part), lambda part: isinstance(part, str)):
        alike = list(run)
        joined += [as_plain_text(alike)] if is_text else alike
    return joined


def partners(parts: Sequence[Part]) -> dict[int, int]:
    """Return, for each OPEN and CLOSE that form a well-nested pair, the index of each by that of the other."""
    found = {}
    opened: list[tuple[int, str]] = []  # each one's index and name
    by_name: dict[str, list[int]] = {}  # the depths in `opened`, so that a stray CLOSE costs no search
    for index, part in enumerate(parts):
        if isinstance(part, str):
            continue
        depths = by_name.setdefault(part.name, [])
        if part.kind is Kind.OPEN:
            depths.append(len(opened))
            opened.append((index, part.name))
        elif part.kind is Kind.CLOSE and depths:
            depth = depths[-1]
            opening, _ = opened[depth]
            found[opening] = index
            found[index] = opening
            for _, name in opened[depth:]:  # those within it were never closed
                by_name[name].pop()
            del opened[depth:]
    return found


def well_paired(parts: Sequence[Part]) -> list[Part]:
    """Return the parts with each OPEN or CLOSE that has no partner as a BREAK, which keeps it in its place."""
    paired = partners(parts)
    result = list(parts)
    for index, part in enumerate(parts):
        if isinstance(part, Code) and part.kind in (Kind.OPEN, Kind.CLOSE) and index not in paired:
            result[index] = replace(part, kind=Kind.BREAK)
    return result


def is_of_kind(part: Part, *kinds: Kind) -> bool:
    """Return whether a part is a code of one of these kinds."""
    return isinstance(part, Code) and part.kind in kinds


def _segments_in(pieces: Iterable[Piece]) -> Iterator[Segment]:
    """Yield all the segments within these pieces."""
    for piece in pieces:
        if not isinstance(piece, str):
            yield from piece.segments()


def _filled(part: Part, translations: Translations) -> Part:
    """Return a part, and if it is a code that holds pieces, the same code with those written out."""
    if isinstance(part, str) or isinstance(part.content, str):
        return part
    return replace(part, content=part.content.written(translations))


def _or_original(written: str | None, segment: Segment, original: str, translations: Translations) -> str:
    """Return what a writer gave. If it refused, record that, and return the original."""
    if written is not None:
        return written
    translations.refused.add(segment)
    return original
