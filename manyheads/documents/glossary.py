"""Terms, and the translation that each must have."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from manyheads.config.corpora import Reading
from manyheads.data.corpora.columns import SOURCE, TARGET, Side
from manyheads.data.corpora.inputs import find_inputs
from manyheads.data.corpora.rows import read_rows
from manyheads.data.corpora.text import single_spaced
from manyheads.data.corpora.tokenised import UNSPACED
from manyheads.errors import UserError

_WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]"


class Glossary:
    """Terms of the source language, each with the translation that it must have.

    A term is found as whole words, in any case. Of terms that overlap, the first and longest holds.
    """

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._terms = {_key(term): single_spaced(translation) for term, translation in terms.items()}
        self._longest = max(map(len, self._terms), default=0)

    @classmethod
    def of(cls, given: Mapping[str, str] | Path | str | None, languages: tuple[str | None, str | None]) -> "Glossary":
        """Return the glossary of a mapping from terms to translations, or of a corpus file of any format.

        With None it is empty. `languages` are the source's and the target's, which choose a file's columns.
        """
        if not isinstance(given, Path | str):
            return cls(given or {})
        files = find_inputs(Path(given))
        if not files:
            raise UserError(f"there is no glossary {given}")
        sides = [Side(SOURCE, languages[0], None), Side(TARGET, languages[1], None)]
        rows = (row for file in files for row in read_rows(file, sides, Reading()) if any(row))
        entries: dict[tuple[str, ...], tuple[str, str]] = {}  # each term as it first came, with its translation
        for term, translation, *_ in rows:
            if not (term.strip() and translation.strip()):
                raise UserError(f"{given}: {term or translation!r} has no counterpart")
            _, first_translation = entries.setdefault(_key(term), (term, translation))
            if first_translation.strip() != translation.strip():
                raise UserError(f"{given} has {term!r} as both {first_translation!r} and {translation!r}: keep one")
        return cls(dict(entries.values()))

    def __len__(self) -> int:
        return len(self._terms)

    def __repr__(self) -> str:
        return repr(self._terms)

    def unmet(self, source: str, translation: str) -> list[tuple[int, int, str]]:
        """Return the start, stop and required translation of each term in `source` that `translation` does not meet."""
        return [
            (start, stop, required)
            for start, stop, required in self._terms_in(source)
            if required.casefold() not in translation.casefold()
        ]

    def _terms_in(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, stop and required translation of each term in the text, from left to right."""
        words = list(re.finditer(_WORD, text)) if self._terms else []
        at = 0
        while at < len(words):
            keys = (tuple(word[0].casefold() for word in words[at : at + size]) for size in range(self._longest, 0, -1))
            key = next((key for key in keys if key in self._terms), ())
            if key:
                yield words[at].start(), words[at + len(key) - 1].end(), self._terms[key]
            at += len(key) or 1


def _key(term: str) -> tuple[str, ...]:
    """Return a term's words without their case, which is the form in which terms are compared."""
    return tuple(word.casefold() for word in re.findall(_WORD, term))
