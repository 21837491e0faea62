"""Lines of UTF-8 text. Only a line feed ends a line."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from manyheads.errors import UserError

_GZIP_MAGIC = b"\x1f\x8b"


def decode_lines(lines: Iterable[bytes], origin: object) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        try:
            text = line.decode("utf-8-sig" if number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            raise UserError(
                f"{origin}, line {number}: byte 0x{line[error.start]:02x} is not valid UTF-8. Save the file as UTF-8"
            ) from None
        yield text.rstrip("\r\n")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or gzip file."""
    try:
        with path.open("rb") as file:
            yield from decode_lines(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file, path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_parallel(*paths: Path) -> Iterator[tuple[str, ...]]:
    """Line n of every file together. Files of unequal length raise an error at the end of the shortest."""
    rows = zip_longest(*map(read_lines, paths))
    for whole_rows, row in enumerate(rows):
        if None in row:
            counts = [whole_rows + (line is not None) for line in row]
            for rest in rows:
                counts = [count + (line is not None) for count, line in zip(counts, rest, strict=True)]
            sizes = " but ".join(f"{path} has {count} lines" for path, count in zip(paths, counts, strict=True))
            raise UserError(f"{sizes}: these files must pair line by line")
        yield row


def single_spaced(text: str) -> str:
    """Every run of white space, line separators included, as one space."""
    return " ".join(text.split())
