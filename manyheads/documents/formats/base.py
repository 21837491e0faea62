"""The interface of a file format, and what several of them need."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from manyheads.checkpoint.model_folder import Languages
from manyheads.config.corpora import Reading
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.languages import is_other_language
from manyheads.data.corpora.text import read_whole
from manyheads.documents.passages import Passage, Piece
from manyheads.documents.scope import Scope
from manyheads.errors import UserError

HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # which the escapes of JSON and YAML can spell
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Edit(NamedTuple):
    """Some characters of a file, and the pieces that are written in their place."""

    start: int
    stop: int
    pieces: Sequence[Piece]


@dataclass(frozen=True)
class FileFormat:
    """A reader of one format, for a translation between these languages. What it writes is always UTF-8."""

    suffixes: ClassVar[tuple[str, ...]]
    takes_columns: ClassVar[bool] = False
    is_one_text: ClassVar[bool] = (
        False  # and not a list of strings, so each passage has the earlier ones as its context
    )
    keeps_byte_order_mark: ClassVar[bool] = True

    languages: Languages = (None, None)
    reading: Reading = field(default_factory=Reading)

    @property
    def usual_scope(self) -> Scope:
        """How far back a context reaches, unless the user says."""
        return "file" if self.is_one_text else "paragraph"

    @classmethod
    def is_corpus(cls, file: Input) -> bool:
        """Return whether this file's rows are to be answered as lines, unless the output is of its own kind."""
        return False

    def passages(self, file: Input) -> Iterator[Passage]:
        """Yield passages that together are the whole file."""
        text = read_whole(file, self.reading.encoding)
        yield Passage([byte_order_mark(file) if self.keeps_byte_order_mark else ""])
        yield from self.passages_of(text, file)

    def passages_of(self, text: str, origin: object) -> Iterator[Passage]:
        """Yield passages that together are this text. `origin` names it in messages."""
        newline = "\r" if newline_of(text) == "\r" else "\n"
        line = 1
        done = 0
        for start, stop, pieces in self.edits(text, origin):
            line += text.count(newline, done, start)
            yield Passage([text[done:start], *pieces], line)
            line += text.count(newline, start, stop)
            done = stop
        yield Passage([text[done:]], line)

    def edits(self, text: str, origin: object) -> Iterable[Edit]:
        """Return, in their order, the stretches of a file's text that are translated or otherwise changed."""
        raise NotImplementedError

    def check_languages(self, source: str | None, target: str | None, origin: object) -> None:
        """Refuse a file that says it is between other languages than those of the translation."""
        for direction, stated, wanted in zip(("from", "into"), (source, target), self.languages, strict=True):
            if is_other_language(stated, wanted):
                raise UserError(
                    f"{origin} is for translations {direction} {stated}, and this one is {direction} {wanted}"
                )


def byte_order_mark(file: Input) -> str:
    """Return the byte-order mark if the file begins with one. Excel needs it to take a file for UTF-8."""
    if not file.path.is_file():
        return ""
    with file.open() as stream:
        return "\ufeff" if stream.read(4).startswith(_BYTE_ORDER_MARKS) else ""


def newline_of(text: str) -> str:
    """Return the characters with which a text ends its first line."""
    first, found, _ = text.partition("\n")
    if not found:
        return "\r" if "\r" in text else "\n"
    return "\r\n" if first.endswith("\r") else "\n"


def character_index(text: str) -> Callable[[int], int]:
    """Return a function from the offset of a byte in a text's UTF-8, as parsers in C and Rust give it, to its index."""
    content = np.frombuffer(text.encode(), np.uint8)
    continuations = np.flatnonzero(content & 0xC0 == 0x80)
    return lambda offset: offset - int(continuations.searchsorted(offset))
