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
    """A term is found as whole words, in any case. Of terms that overlap, the first and longest holds."""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._terms = {_key(term): single_spaced(translation) for term, translation in terms.items()}
        self._longest = max(map(len, self._terms), default=0)

    @classmethod
    def of(cls, given: Mapping[str, str] | Path | str | None, languages: tuple[str | None, str | None]) -> "Glossary":
        """A file is a corpus of any format."""
        if not isinstance(given, Path | str):
            return cls(given or {})
        if not (files := find_inputs(Path(given))):
            raise UserError(f"there is no glossary {given}")
        sides, terms = [Side(SOURCE, languages[0], None), Side(TARGET, languages[1], None)], dict[tuple, tuple]()
        for term, translation in (row[:2] for file in files for row in read_rows(file, sides, Reading()) if any(row)):
            if not (term.strip() and translation.strip()):
                raise UserError(f"{given}: {term or translation!r} has no counterpart")
            if terms.setdefault(_key(term), (term, translation))[1].strip() != translation.strip():
                raise UserError(f"{given} has {term!r} as both {terms[_key(term)][1]!r} and {translation!r}: keep one")
        return cls(dict(terms.values()))

    def __len__(self) -> int:
        return len(self._terms)

    def __repr__(self) -> str:
        return repr(self._terms)

    def unmet(self, source: str, translation: str) -> list[tuple[int, int, str]]:
        """Where the source has a term whose translation is missing, and that translation."""
        return [found for found in self._terms_in(source) if found[2].casefold() not in translation.casefold()]

    def _terms_in(self, text: str) -> Iterator[tuple[int, int, str]]:
        words, at = list(re.finditer(_WORD, text)) if self._terms else [], 0
        while at < len(words):
            keys = (tuple(word[0].casefold() for word in words[at : at + size]) for size in range(self._longest, 0, -1))
            if key := next((key for key in keys if key in self._terms), ()):
                yield words[at].start(), words[at + len(key) - 1].end(), self._terms[key]
            at += len(key) or 1


def _key(term: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in re.findall(_WORD, term))
