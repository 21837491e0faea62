"""CoNLL: a word a line, with its tags beside it, and a blank line after each sentence."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from manyheads.data.formats.columns import Side
from manyheads.data.formats.inputs import Input, Place, Placed
from manyheads.data.formats.text import one_word, read_lines
from manyheads.errors import UserError


def read_conll(file: Input, sides: Sequence[Side], encoding: str | None) -> Iterator[Placed]:
    """By default the first and the last column; in CoNLL-U, the word and its universal part of speech."""
    is_universal = file.name.suffix == ".conllu"
    if named := [side.column for side in sides if side.column and not side.number]:
        raise UserError(f"{file} has no header, so give `columns` by number from 1, and not as {named[0]}")
    defaults = (1, 3) if is_universal else (0, -1)
    places = [side.number - 1 if side.number else defaults[side.is_second] for side in sides]
    width = 0
    for is_sentence, lines in groupby(enumerate(read_lines(file, encoding), 1), lambda line: bool(line[1].strip())):
        words: dict[int, list[str]] = {}
        for number, line in lines if is_sentence else ():
            cells = line.rstrip(" \t").split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]
            if cells[0] == "-DOCSTART-" or (is_universal and _is_not_a_word(cells[0])):
                continue
            width = width or max(len(cells), len(sides), max(places) + 1)
            if len(cells) != width:
                raise UserError(
                    f"{file}, line {number} has {len(cells)} column{'s' * (len(cells) > 1)}, where {width} are expected"
                )
            words[number] = [one_word(cells[place]) for place in places]
        if words:
            row = tuple(" ".join(column) for column in zip(*words.values(), strict=True))
            yield Place(file, f"line {min(words)}", list(words)), row


def _is_not_a_word(first_cell: str) -> bool:
    """CoNLL-U's comments, its ranges such as 3-4, and its empty nodes such as 5.1."""
    return first_cell.startswith("#") or first_cell.replace("-", ".").count(".") == 1
