"""TSV and CSV tables, which come back with a column of translations added. They are read a row at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, pairwise
from typing import ClassVar

from manyheads.data.corpora.columns import SOURCE, TEXT, Side
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.tables import find_columns, has_text, open_table, ragged_row
from manyheads.data.corpora.text import read_chunks
from manyheads.documents.formats.base import FileFormat, byte_order_mark
from manyheads.documents.passages import Part, Passage, Piece, as_plain_text
from manyheads.documents.strings.dialect import ANY_STRING
from manyheads.documents.strings.parser import text_from
from manyheads.errors import UserError

_STRING = replace(TEXT, headings={*TEXT.headings, "string", "message", "value", "default", "msgid"})
_HEADER_ROWS = 10
_OF_A_FORMULA = "=+-@"
_SIGNED_NUMBER = re.compile(r"[-+][0-9][0-9.,]*+(?![-+*/^&(!|])")


class Rows(FileFormat):
    """The base of the formats whose rows each get one more field."""

    takes_columns = True

    @classmethod
    def is_corpus(cls, file: Input) -> bool:
        return True

    def passages_of(self, text: str, origin: object) -> Iterator[Passage]:
        raise UserError("a table is read from a file. To translate its cells here, give them as texts with no format")

    def side_among(self, names: Sequence[str]) -> Side:
        """Return how to find the text among these headings: by `--column`, as a corpus's source, or as plain text."""
        column = self.reading.columns[0] if self.reading.columns else None
        source = Side(SOURCE, self.languages[0], column)
        is_plain = not column and not source.candidates(names) and Side(_STRING).candidates(names)
        return Side(_STRING) if is_plain else source

    def new_name(self, names: Sequence[str]) -> str:
        """Return the heading of the translations, which is none of these: their language, or else `translation`."""
        taken = {name.strip().casefold() for name in names}
        choices = chain([self.languages[1] or "translation", "translation"], (f"translation_{n}" for n in count(2)))
        return next(name for name in choices if name.casefold() not in taken)

    def lines_with_ends(self, file: Input) -> Iterator[str]:
        """Yield a file's lines exactly as they are, each with the characters that end it."""
        pending = ""
        end = None
        for chunk in read_chunks(file, self.reading.encoding):
            end = end or ("\n" if "\n" in chunk else "\r" if "\r" in chunk else None)
            *lines, pending = (pending + chunk).split(end or "\n")
            yield from (f"{line}{end}" for line in lines)
        if pending:
            yield pending


class Tsv(Rows):
    """A table with tabs between its cells."""

    suffixes: ClassVar[tuple[str, ...]] = (".tsv",)
    is_csv: ClassVar[bool] = False

    def passages(self, file: Input) -> Iterator[Passage]:
        rows, sample, delimiter, is_quoted = open_table(file, self.reading, self.is_csv, keep_all=True)
        lines = self.lines_with_ends(file)
        yield Passage([byte_order_mark(file)])
        if not sample:
            yield Passage(list(lines))
            return
        first_cells = next((cells for _, cells in sample[:_HEADER_ROWS] if has_text(cells[1:])), sample[0][1])
        side = self.side_among(first_cells)
        last_heading, (place,), width = find_columns(sample, [side], self.reading, file, may_have_title=True)
        if not last_heading and not side.column and first_cells[0].strip().casefold() in ("id", "key", "name"):
            raise UserError(f"{file}: which of {', '.join(first_cells)} has the text? Name it with --column")
        has_quotes = delimiter != "\t" or any('"' in chunk for chunk in read_chunks(file, self.reading.encoding))
        write = partial(_as_cell, delimiter if is_quoted and has_quotes else None)
        for (line, cells), (next_line, _) in pairwise(chain(rows, [(None, None)])):
            assert line and cells is not None
            raw = "".join(islice(lines, next_line and next_line - line))
            is_header = line == last_heading and (width == 1 or has_text(cells[1:]) or side.is_heading(cells[0]))
            if not is_header and (line <= last_heading or not has_text(cells)):
                yield Passage([raw], line)
                continue
            if len(cells) > width:
                raise UserError(ragged_row(file, line, cells, width, delimiter))
            source = cells[place] if place < len(cells) else ""
            cell: Piece = text_from([source], write(source, [source]), partial(write, source), ANY_STRING)
            row = raw.rstrip("\r\n")
            padding = delimiter * (width + 1 - len(cells))
            yield Passage([row + padding, self.new_name(cells) if is_header else cell, raw[len(row) :]], line)


class Csv(Tsv):
    """A table as a spreadsheet saves it."""

    suffixes = (".csv",)
    is_csv = True


def _as_cell(quoted_delimiter: str | None, source: str, parts: list[Part]) -> str:
    """Return some parts as a cell, in quotes if the table has them and it needs them. It never becomes a formula."""
    text = as_plain_text(parts)
    if source[:1] not in _OF_A_FORMULA and not _SIGNED_NUMBER.match(text):
        text = text.lstrip(_OF_A_FORMULA)
    if quoted_delimiter and re.search(f'["\r\n{re.escape(quoted_delimiter)}]', text):
        return '"{}"'.format(text.replace('"', '""'))
    return text
