"""ICU messages: an argument in braces, whose `plural` or `select` has a branch of text for each case."""

import re
from collections.abc import Callable, Mapping

from manyheads.documents.passages import Passage, Piece

_HEAD = re.compile(r"\{\s*[^\s{},]+\s*,\s*(plural|selectordinal|select)\s*,\s*(?:offset\s*:\s*[0-9]+)?")
_SELECTOR = re.compile(r"\s*[^\s{}]+\s*\{")
_BRACE = re.compile(r"'[{}]'|[{}]")  # ICU quotes a brace that is text


def matching_braces(string: str) -> dict[int, int]:
    """Return the index of each closing brace by that of its opening one."""
    closing = {}
    opened = []
    for brace in _BRACE.finditer(string):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            closing[opened.pop()] = brace.start()
    return closing


def with_branches(
    string: str, start: int, closing: Mapping[int, int], parse: Callable[[str, bool], Piece]
) -> Passage | None:
    """Return the argument that begins at `start` with each of its branches parsed, or None if it has no branches.

    `closing` is from `matching_braces`. `parse` takes a branch's text, and whether the argument is a number.
    """
    head = _HEAD.match(string, start, closing[start])
    if not head:
        return None
    pieces: list[Piece] = []
    written = start
    done = head.end()
    while selector := _SELECTOR.match(string, done, closing[start]):
        end = closing.get(selector.end() - 1)
        if end is None:
            return None
        pieces += [string[written : selector.end()], parse(string[selector.end() : end], head[1] != "select")]
        written = end
        done = end + 1
    if string[done : closing[start]].strip():
        return None
    return Passage([*pieces, string[written : closing[start] + 1]])
