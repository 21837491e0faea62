"""Bytes to lines. A line feed ends a line; in a file that has none, a carriage return does."""

import codecs
import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from manyheads.data.corpora.inputs import Input
from manyheads.errors import UserError

MAX_LINE_CHARACTERS = 1 << 20
_CHUNK = 1 << 18


def read_lines(file: Path | Input, encoding: str | None = None) -> Iterator[str]:
    with (file if isinstance(file, Input) else Input(file)).open() as stream:
        lines = chain.from_iterable(lines_as_they_come(stream, file, encoding))
        first = list(islice(lines, 2))
        if len(first) == 1 and first[0].count("\r") > 1:
            raise UserError(f"{file} ends in a line feed, but has only carriage returns before it: use one kind")
        yield from chain(first, lines)


def read_chunks(file: Input, encoding: str | None) -> Iterator[str]:
    """For a format whose lines may be of any length."""
    with file.open() as stream:
        try:
            yield from _decode(stream, file, encoding)
        except UnicodeDecodeError as error:
            raise _not_valid(error, file, encoding) from None


def lines_as_they_come(stream: Any, origin: object, encoding: str | None = None) -> Iterator[list[str]]:
    """The whole lines of each read. None waits for input that has not been written yet."""
    done, pending, end = 0, "", None
    try:
        for text in _decode(stream, origin, encoding):
            pending += text
            if end is None and ("\n" in text or len(pending) > MAX_LINE_CHARACTERS):
                end = "\n" if "\n" in text else "\r"
            *lines, pending = pending.split(end) if end else [pending]
            _check_lengths([*lines, pending], origin, done)
            if lines:
                yield _trimmed(lines)
                done += len(lines)
    except UnicodeDecodeError as error:
        before = pending + error.object[: error.start].decode(error.encoding.replace("charmap", "latin-1"), "ignore")
        line = done + 1 + before.count(end or ("\n" if "\n" in before else "\r"))
        raise _not_valid(error, f"{origin}, line {line}", encoding) from None
    if pending := pending.lstrip("\ufeff"):
        yield _trimmed([pending] if end else pending.removesuffix("\r").split("\r"))


def _not_valid(error: UnicodeDecodeError, where: object, encoding: str | None) -> UserError:
    byte, name = error.object[error.start], (encoding or error.encoding).upper()
    return UserError(f"{where}: byte 0x{byte:02x} is not valid {name}. Save the file as UTF-8, or name its encoding")


def _decode(stream: Any, origin: object, encoding: str | None) -> Iterator[str]:
    head = stream.peek(64)[:64]
    found = json.detect_encoding(head)
    marked = found if found in ("utf-8-sig", "utf-16", "utf-32") else None  # a byte-order mark outranks `encoding`
    if not marked and (encoding in ("utf-16", "utf-32") or (not encoding and head.count(0) > max(len(head) // 3, 2))):
        raise UserError(f"{origin} is not UTF-8 and has no byte-order mark: name its encoding, such as utf-16-le")
    return codecs.iterdecode(iter(partial(stream.read1, _CHUNK), b""), marked or encoding or "utf-8")


def _trimmed(lines: list[str]) -> list[str]:
    """Files that were joined end to end have byte-order marks further in, too."""
    return [line.lstrip("\ufeff").rstrip("\r") for line in lines]


def _check_lengths(lines: Iterable[str], origin: object, done: int) -> None:
    for number, line in enumerate(lines, done + 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(f"{origin}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters")


def single_spaced(text: str) -> str:
    """Every run of white space, line separators included, as one space."""
    return " ".join(text.split())


def one_word(text: str) -> str:
    """So that words can be joined by spaces, and cut there again."""
    return "_".join(text.split()) or "_"
