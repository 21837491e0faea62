"""TSV and CSV, with or without a header, a title, or a spreadsheet's quoting."""

import ast
import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from manyheads.config.corpora import Reading
from manyheads.data.corpora.columns import Side, choose, not_found, with_alternatives
from manyheads.data.corpora.foreign import plain_lines
from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.languages import code_of_tag
from manyheads.data.corpora.text import MAX_LINE_CHARACTERS, one_word, read_lines
from manyheads.errors import UserError
from manyheads.wording import plural, shortened

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 200
_HEADER_ROWS = 10  # a header is among the first of them
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_PYTHON_TEXT = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")

_Row = tuple[int, list[str]]  # its first line's number, and its cells


class Table(NamedTuple):
    """A table's rows from its first line on, with what has been found out about it."""

    rows: Iterator[_Row]
    sample: list[_Row]  # the first that have text
    delimiter: str
    is_quoted: bool


def open_table(file: Input, reading: Reading, is_csv: bool, keep_all: bool) -> Table:
    """Begin to read a TSV or CSV file. Without `keep_all`, a long run of blank rows at its start is left out."""
    delimiter, is_quoted, rows = _rows_of_cells(file, reading, is_csv)
    first = list(islice(rows, _SAMPLE_ROWS))
    while not any(has_text(cells) for _, cells in first):
        more = list(islice(rows, _SAMPLE_ROWS))
        if not more:
            break
        first = first + more if keep_all else more
    return Table(chain(first, rows), [row for row in first if has_text(row[1])], delimiter, is_quoted)


def ragged_row(file: Input, line: int, cells: list[str], width: int, delimiter: str) -> str:
    """Return the start of the message for a row with more or fewer cells than the others."""
    return (
        f"{file}, line {line} has {plural(len(cells), 'cell')}, and the others have {width}. "
        f"Is there a {delimiter!r} or a line break in a sentence? Mend the line"
    )


def read_table(file: Input, sides: Sequence[Side], reading: Reading, is_csv: bool, keep_all: bool) -> Iterator[Placed]:
    """Yield each row of a TSV or CSV file as the cells of these sides, with its place.

    Unless `reading` gives them, the delimiter, the quoting and the header are found from the file. With `keep_all`, a
    blank line gives a row of blanks. A ragged row is refused, or left out if `reading` says so.
    """
    rows, sample, delimiter, _ = open_table(file, reading, is_csv, keep_all)
    if not sample:
        return
    last_heading, places, width = find_columns(sample, sides, reading, file, may_have_title=not keep_all)
    body = [row for row in sample if row[0] > last_heading]
    lengths = {width, _usual_length(body or sample, sides)}
    readers = [_CELL_READERS.get(side.role.content, str) for side in sides]
    skipped = 0
    example = ""
    blanks = 0
    for line, cells in rows:
        here = Place(file, f"line {line}", (), blanks)
        if line <= last_heading or not has_text(cells):
            blanks += 1
            if keep_all and line > last_heading:
                yield here, ("",) * len(sides)
        # A cell more or less moves every column after it, and may be half of a sentence.
        elif len(cells) > max(places) and (len(cells) in lengths or width <= 2) and not has_text(cells[width:]):
            yield here, tuple(read(cells[place]) for read, place in zip(readers, places, strict=True))
        elif reading.skip_ragged_rows:
            skipped += 1
            example = example or f"line {line}: {shortened(delimiter.join(cells))!r}"
        else:
            problem = ragged_row(file, line, cells, width, delimiter)
            raise UserError(f"{problem}, set `quoted`, or for training data set `skip_ragged_rows: true`")
    if skipped:
        log.warning("%s: left out %d ragged rows, such as %s", file, skipped, example)


def _rows_of_cells(file: Input, reading: Reading, is_csv: bool) -> tuple[str, bool, Iterator[_Row]]:
    """Return a table's delimiter, whether it has quoting, and all its rows cut into cells."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(file, reading.encoding)
    lines = lines if reading.format else plain_lines(file, lines)
    head = list(islice(lines, _SAMPLE_ROWS))
    delimiter = reading.delimiter
    hint = re.fullmatch("sep=(.)", head[0]) if head else None  # Excel's
    if hint:
        head[0] = ""
        delimiter = delimiter or hint[1]
    delimiter = delimiter or _find_delimiter(head, is_csv, file)
    quoted = reading.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _has_quoting(read_lines(file, reading.encoding))
    return delimiter, quoted, _split(chain(head, lines), delimiter, quoted, file)


def _list_in(cell: str) -> list[str] | None:
    """Return the list of texts that a cell spells, or None. pandas writes a list into a cell as Python or NumPy shows
    it.
    """
    if re.fullmatch(rf"\[(?:(?:{_PYTHON_TEXT})[,\s]*+)+\]", cell):
        with suppress(SyntaxError, ValueError):
            return list(map(ast.literal_eval, re.findall(_PYTHON_TEXT, cell)))
    return None


def _words(cell: str) -> str:
    """Return a cell's words with spaces between them, whether it is a list or is such a text already."""
    items = _list_in(cell)
    return " ".join(map(one_word, items)) if items else cell


def _tags(cell: str) -> str:
    """Return a cell's tags with spaces between them. It may be a list of numbers, or whatever `_words` takes."""
    return " ".join(re.findall(r"\d+", cell)) if re.fullmatch(r"\[[\d,\s]+\]", cell) else _words(cell)


def _alternatives(cell: str) -> str:
    """Return a cell that is a list of texts, or one text, as `with_alternatives` joins them."""
    return "" if cell == "[]" else with_alternatives(_list_in(cell) or [cell])


_CELL_READERS: dict[str, Callable[[str], str]] = {
    "words": _words,
    "tags": _tags,
    "sentences": lambda cell: " ".join(_list_in(cell) or [cell]),
    "alternatives": _alternatives,
    "alternative numbers": lambda cell: with_alternatives(_tags(cell).split()),
}


def has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _usual_length(rows: list[_Row], sides: Sequence[Side]) -> int:
    """Return the rows' commonest count of cells, preferring a count that is enough for the sides."""
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda length: (length >= len(sides), counts[length], -length))


def _find_delimiter(head: list[str], is_csv: bool, file: Input) -> str:
    """Return the delimiter that cuts the most lines of `head` into the same count of cells, or refuse a tie."""
    lines = [line.replace("\r", " ") for line in head if line.strip()]
    if not is_csv and 2 * len([line for line in lines if "\t" in line]) >= len(lines):
        return "\t"
    evenness = {}
    for delimiter in ",;\t|":
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            for row in csv.reader(lines, delimiter=delimiter, strict=delimiter != "\t"):
                widths[len(row)] += 1 if len(row) > 1 else 0
        evenness[delimiter] = max(widths.values(), default=0)
    most_rows = max(evenness.values())
    best = [delimiter for delimiter, rows in evenness.items() if rows == most_rows and rows > 0]
    if len(best) > 1:
        raise UserError(f"{file}: the delimiter could be {' or '.join(map(repr, best))}. Set `delimiter`")
    if best:
        return best[0]
    return "," if is_csv else "\t"


def _has_quoting(lines: Iterable[str]) -> bool:
    """Return whether a TSV's quotation marks are a spreadsheet's, and not part of its sentences.

    They are if they always wrap whole cells within a line, and either some hide a quote or a tab, or all cells have
    them, or just those with a comma do. So an unpaired quote never joins rows.
    """
    well_formed = re.compile(rf'(?:{_QUOTED_CELL}|[^"\t]*+)(?:\t(?:{_QUOTED_CELL}|[^"\t]*+))*+')
    hides_something = False
    all_quoted = True
    only_commas = True
    for line in filter(str.strip, lines):
        wrapped = []
        bare = line
        if '"' in line:
            if not well_formed.fullmatch(line):
                return False
            wrapped = re.findall(_QUOTED_CELL, line)
            bare = re.sub(_QUOTED_CELL, "", line)
        hides_something = hides_something or any(re.search('["\t]', cell[1:-1]) for cell in wrapped)
        all_quoted = all_quoted and not bare.strip()
        only_commas = only_commas and "," not in bare and all("," in cell for cell in wrapped)
    return hides_something or all_quoted or only_commas


def _split(lines: Iterable[str], delimiter: str, quoted: bool, file: Input) -> Iterator[_Row]:
    """Yield each row's cells, with the number of its first line. If `quoted`, a cell may span lines."""
    if not quoted:
        yield from enumerate((line.split(delimiter) for line in lines), 1)
        return
    reader = csv.reader((line.replace("\r", " ") + "\n" for line in lines), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line}: a quoted cell does not end as it should ({error}). "
            "If the file's quotation marks are plain text, set `quoted: false`"
        ) from None


def find_columns(
    rows: list[_Row], sides: Sequence[Side], reading: Reading, file: Input, may_have_title: bool
) -> tuple[int, list[int], int]:
    """Return the line of the header or last title, or 0; each side's column; and the count of columns.

    `rows` are the first that have text. Refuse a table in which the sides cannot be found.
    """
    width = _usual_length(rows, sides)
    # A title has only its first cell. Many such rows are sentences with no translation.
    start = next((n for n, (_, cells) in enumerate(rows[:_HEADER_ROWS]) if width == 1 or has_text(cells[1:])), 0)
    numbered = all(side.number is not None for side in sides)
    if reading.header is not False:
        for line, cells in rows[: start + 1]:
            is_header = not numbered or (_names_all(cells, sides) and not _names_all(rows[-1][1], sides))
            places = choose(cells, sides, f"{file}, line {line}") if is_header else None
            if places:
                return line, places, len(cells)

    # No row names the sides, so they go by their numbers or their order.
    line, cells = rows[start]
    places = None
    if numbered:
        places = choose([""] * width, sides, "")
    elif len(sides) > 2 or (len(sides) == 2 and sides[1].role.is_input):
        is_plain = width == len(sides) and not any(side.column for side in sides)
        has_names = any(side.is_heading(cell) for side in sides for cell in cells)
        places = list(range(width)) if is_plain and (reading.header is not None or not has_names) else None
    elif not any(side.column for side in sides) and not any(has_text(row[2:width]) for _, row in rows):
        width = min(width, 2)
        is_either = len(sides) < width and not sides[0].role.has_language
        if not is_either and (reading.header is not None or not _is_another_header(cells[:2], sides)):
            places = [0 if side.role.is_input or width < 2 else 1 for side in sides]
    if not places or len(set(places)) < len(sides):
        raise not_found(cells, sides, f"{file}, line {line}")
    if reading.header:
        return line, places, width
    titles = rows[:start] if may_have_title else []
    for line, cells in titles:
        log.warning("%s, line %d is taken for a title: %s", file, line, cells[0][:60])
    return (titles[-1][0] if titles else 0), places, width


def _is_another_header(cells: list[str], sides: Sequence[Side]) -> bool:
    """Return whether two cells are a header that does not suit the sides.

    Such a header names a side in the other's place, or beside a language or a name that was not asked for.
    """
    if len(cells) < 2 or len(sides) < 2:
        return False
    is_reversed = any(map(Side.is_heading, sides, cells[::-1]))
    is_likely = not sides[0].role.has_language or all(map(code_of_tag, cells))
    return is_reversed or (any(map(Side.is_heading, sides, cells)) and is_likely)


def _names_all(cells: list[str], sides: Sequence[Side]) -> bool:
    """Return whether each side is named by one of the cells.

    That is so in a header, and also in every row of a table that has columns of language codes.
    """
    return all(any(map(side.is_heading, cells)) for side in sides)
