"""CoNLL: a word a line, with its tags beside it, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.text import one_word, read_lines
from manyheads.errors import UserError
from manyheads.wording import plural

_PREAMBLE = re.compile(r"-DOCSTART-|# (id |[^\t]*=)")  # and not the word `#` with its tags
_ENOUGH_LINES = 10
_HEADER = re.compile(r"(word|token)s? (ner_|pos_)?(tag|label)s?", re.IGNORECASE)


def read_conll(file: Input, sides: Sequence[Side], encoding: str | None) -> Iterator[Placed]:
    """By default the first and the last column; in CoNLL-U, the word and its universal part of speech."""
    is_universal = file.name.suffix == ".conllu"
    if named := [side.column for side in sides if side.column and not side.number]:
        raise UserError(f"{file} has no header, so give `columns` by number from 1, and not as {named[0]}")
    defaults = (1, 3) if is_universal else (0, -1)
    places = [side.number - 1 if side.number else defaults[0 if side.role.is_input else 1] for side in sides]
    width = 0
    for is_sentence, lines in groupby(enumerate(read_lines(file, encoding), 1), lambda line: bool(line[1].strip())):
        words: dict[int, list[str]] = {}
        for number, line in lines if is_sentence else ():
            cells = _cells(line)
            is_header = number == 1 and _HEADER.fullmatch(f"{cells[0]} {cells[-1]}")
            if is_header or (not words and _PREAMBLE.match(line)) or (is_universal and not cells[0].isdecimal()):
                continue  # CoNLL-U has ranges such as 3-4, and empty nodes such as 5.1
            width = width or max(len(cells), len(sides), max(places) + 1)
            if len(cells) != width:
                raise UserError(f"{file}, line {number} has {plural(len(cells), 'column')}, where {width} are expected")
            words[number] = [one_word(cells[place]) for place in places]
        if words:
            row = tuple(" ".join(column) for column in zip(*words.values(), strict=True))
            yield Place(file, f"line {min(words)}", list(words)), row


def looks_like_conll(head: Sequence[str]) -> bool:
    """Whether these first lines are all of one count of columns, with no space in a tag, and end a sentence."""
    rows = [_cells(line) for line in head if line.strip() and not _PREAMBLE.match(line)]
    if len(rows) < _ENOUGH_LINES and not any("\t" in line for line in head):
        return False  # a few sentences may well have as many words each
    widths = Counter(map(len, rows)).most_common(1)
    is_even = bool(rows) and widths[0][0] > 1 and widths[0][1] > 0.7 * len(rows)  # the reader names a ragged one
    return is_even and not any(" " in cells[-1] for cells in rows) and not all(map(str.strip, head))


def _cells(line: str) -> list[str]:
    return line.rstrip(" \t").split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]
