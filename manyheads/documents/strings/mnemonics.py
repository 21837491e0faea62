"""The mark before a menu entry's key, as in `Save &As`, `~Open` and `_File`. A model must see the word without it."""

from typing import NamedTuple

import regex

from manyheads.documents.passages import Part

_MARKED = regex.compile(
    r"(?<![^\s(\"'-])[&~_](?=\p{L}+(?![\w;/]))"  # at a word's start
    r"|(?<=\b\p{L}\p{Ll}*)&(?=\p{Ll}+(?![\w;=]))"  # within a word, but not as in R&D
    r"|(?<=\b\p{Lu}\p{Ll}*)[~_](?=\p{Ll}+(?![\w.]\w))"  # the same, but not as in file_name
)
_NO_MARK = regex.compile(  # as in `drag&drop` and `~two minutes`
    r"(?<=\w)&(?:drop|paste|play|replace|roll)\b|~(?:a|half|one|two|three|four|five|six|seven|eight|nine|ten)\b"
)
_LONGEST_LABEL = 80


class Mnemonic(NamedTuple):
    """A label's mark, and the letter that it stands before."""

    mark: str
    letter: str

    def put_into(self, parts: list[Part]) -> list[Part]:
        """Return the parts with the mark before the same letter, or else before the first one."""
        for wanted in (rf"(?i)\b{self.letter}", rf"(?i){self.letter}", r"[\p{Lu}\p{Ll}]"):
            for index, part in enumerate(parts):
                if isinstance(part, str) and (found := regex.search(wanted, part)):
                    marked = part[: found.start()] + self.mark + part[found.start() :]
                    return [*parts[:index], marked, *parts[index + 1 :]]
        return [*parts, f"({self.mark}{self.letter.upper()})"]  # as Chinese and Japanese menus have it


def without_mnemonic(label: str) -> tuple[str, Mnemonic | None]:
    """Return a string without its mnemonic's mark, and that mnemonic. A label has only one."""
    match = _MARKED.search(label) if len(label) <= _LONGEST_LABEL else None
    if not match or label.count(match[0]) > 1 or _NO_MARK.match(label, match.start()):
        return label, None
    return label[: match.start()] + label[match.end() :], Mnemonic(match[0], label[match.end()])
