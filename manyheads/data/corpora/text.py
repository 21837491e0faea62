"""Bytes to lines. A line feed ends a line; in a file that has none, a carriage return does."""

import codecs
import html
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from manyheads.data.corpora.inputs import Input
from manyheads.errors import UserError

MAX_LINE_CHARACTERS = 1 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 25
_CHUNK = 1 << 18


def read_lines(file: Path | Input, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a text file, which may be compressed, without their line ends."""
    readable = file if isinstance(file, Input) else Input(file)
    with readable.open() as stream:
        lines = chain.from_iterable(lines_as_they_come(stream, file, encoding))
        first = list(islice(lines, 2))
        if len(first) == 1 and first[0].count("\r") > 1:
            raise UserError(f"{file} ends in a line feed, but has only carriage returns before it: use one kind")
        yield from chain(first, lines)


def read_chunks(file: Input, encoding: str | None) -> Iterator[str]:
    """Yield a file's text in chunks that ignore line ends, for a format whose lines may be of any length."""
    with file.open() as stream:
        try:
            yield from _decode(stream, file, encoding)
        except UnicodeDecodeError as error:
            raise _not_valid(error, file, encoding) from None


def unescaped_html(text: str) -> str:
    """Return a text without HTML's escapes. Python's own function raises for a number of thousands of digits."""
    return html.unescape(re.sub(r"&#0*+[0-9]{9,}+;?", "\ufffd", re.sub(r"&#0{2,}+", "&#0", text)))


def read_whole(file: Input, encoding: str | None) -> str:
    """Return all of a file's text, for a format that is parsed at once. Refuse a file that is over the limit."""
    chunks = []
    size = 0
    for chunk in read_chunks(file, encoding):
        size += len(chunk)
        if size > MAX_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{file} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for its format: divide it"
            )
        chunks.append(chunk)
    return "".join(chunks)


def lines_as_they_come(stream: Any, origin: object, encoding: str | None = None) -> Iterator[list[str]]:
    """Yield a list of the whole lines that each read of a stream brings.

    No line waits for input that has not been written yet. `origin` names the stream in messages.
    """
    done = 0  # lines that have been yielded
    pending = ""
    end = None  # the character that ends a line, once that is known
    try:
        for text in _decode(stream, origin, encoding):
            pending += text
            if end is None and ("\n" in text or len(pending) > MAX_LINE_CHARACTERS):
                end = "\n" if "\n" in text else "\r"
            lines: list[str] = []
            if end:
                *lines, pending = pending.split(end)
            _check_lengths([*lines, pending], origin, done)
            if lines:
                yield _trimmed(lines)
                done += len(lines)
    except UnicodeDecodeError as error:
        before = pending + error.object[: error.start].decode(error.encoding.replace("charmap", "latin-1"), "ignore")
        end = end or ("\n" if "\n" in before else "\r")
        line = done + 1 + before.count(end)
        raise _not_valid(error, f"{origin}, line {line}", encoding) from None
    if pending := pending.lstrip("\ufeff"):
        yield _trimmed([pending] if end else pending.removesuffix("\r").split("\r"))


def _not_valid(error: UnicodeDecodeError, where: object, encoding: str | None) -> UserError:
    """Return the error to raise for a byte that is not valid in the file's encoding."""
    byte = error.object[error.start]
    name = (encoding or error.encoding).upper()
    return UserError(f"{where}: byte 0x{byte:02x} is not valid {name}. Save the file as UTF-8, or name its encoding")


def _decode(stream: Any, origin: object, encoding: str | None) -> Iterator[str]:
    """Yield a stream's text in chunks, decoded by its byte-order mark, or else as `encoding`, or else as UTF-8."""
    head = stream.peek(64)[:64]
    detected = json.detect_encoding(head)
    # A byte-order mark outranks `encoding`.
    marked = detected if detected in ("utf-8-sig", "utf-16", "utf-32") else None
    has_many_zeros = head.count(0) > max(len(head) // 3, 2)
    if not marked and (encoding in ("utf-16", "utf-32") or (not encoding and has_many_zeros)):
        raise UserError(f"{origin} is not UTF-8 and has no byte-order mark: name its encoding, such as utf-16-le")
    return codecs.iterdecode(iter(partial(stream.read1, _CHUNK), b""), marked or encoding or "utf-8")


def _trimmed(lines: list[str]) -> list[str]:
    """Return lines without a leading byte-order mark or a trailing carriage return.

    Files that were joined end to end have byte-order marks further in, too.
    """
    return [line.lstrip("\ufeff").rstrip("\r") for line in lines]


def _check_lengths(lines: Iterable[str], origin: object, done: int) -> None:
    """Refuse a line that is over the limit on length. `done` lines have come before these."""
    for number, line in enumerate(lines, done + 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(f"{origin}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters")


def single_spaced(text: str) -> str:
    """Return the text stripped, with every run of white space, line separators included, as one space."""
    return " ".join(text.split())


def one_word(text: str) -> str:
    """Return the text with underscores for its white space, or one underscore if it is blank.

    Words can then be joined by spaces, and cut there again.
    """
    return "_".join(text.split()) or "_"
