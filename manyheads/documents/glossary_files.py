"""Reading a glossary: a table in any corpus format, or a termbase in TBX."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from manyheads.checkpoint.model_folder import Languages
from manyheads.config.corpora import Reading
from manyheads.data.corpora.columns import SOURCE, TARGET, ColumnsUnclear, Side
from manyheads.data.corpora.inputs import Input, find_inputs
from manyheads.data.corpora.localisation import XML_LANG
from manyheads.data.corpora.markup import elements
from manyheads.data.corpora.rows import first_bytes, read_rows
from manyheads.data.corpora.text import single_spaced
from manyheads.documents.glossary import Glossary
from manyheads.errors import UserError

_TERM = replace(SOURCE, headings={*SOURCE.headings, "term", "terms", "word", "phrase"})
_TRANSLATION = replace(TARGET, headings={*TARGET.headings, "translations", "equivalent"})
_NOT_TO_BE_USED = ("deprecated", "superseded", "notrecommended", "obsolete", "forbidden")

Given = Glossary | Mapping[str, str] | Path | str | None
_Entry = tuple[str, list[str]]  # a term and its translations


def glossary_of(given: Given, languages: Languages, columns: Sequence[str] | None = None) -> Glossary:
    """Return the glossary of a mapping from terms to translations, or of a file. With None it is empty.

    `languages` are the source's and the target's. They choose a file's columns, unless `columns` names those.
    """
    if isinstance(given, Glossary):
        return given
    if not isinstance(given, Path | str):
        if columns:
            raise UserError("--glossary-columns is for the file of a --glossary")
        entries = [(term, [translation]) for term, translation in (given or {}).items()]
        return Glossary(dict(_checked(entries, "the glossary")), languages)
    files = find_inputs(Path(given))
    if not files:
        raise UserError(f"there is no glossary {given}")
    names = [str(column) for column in columns] if columns else [None, None]
    sides = [Side(role, lang, name) for role, lang, name in zip((_TERM, _TRANSLATION), languages, names, strict=True)]
    terms: dict[str, list[str]] = {}
    try:
        for file in files:
            is_tbx = _is_tbx(file)
            for term, translations in _checked(_tbx_entries(file, sides) if is_tbx else _rows(file, sides), file):
                known = terms.setdefault(term, translations)
                if known != translations and not is_tbx:  # in a termbase, one word may name two concepts
                    raise UserError(f"{file} has {term!r} as both {known[0]!r} and {translations[0]!r}: keep one")
                terms[term] = list(dict.fromkeys([*known, *translations]))
    except ColumnsUnclear as error:
        advice = "Name the column of terms and that of translations with --glossary-columns, or number them from 1"
        raise UserError(f"{error.problem}. {advice}") from None
    return Glossary(terms, languages)


def _checked(entries: Iterator[_Entry] | list[_Entry], origin: object) -> Iterator[_Entry]:
    """Yield the entries with single spaces, and refuse one that lacks a side."""
    for term, translations in entries:
        if not (term.strip() and translations[0].strip()):
            raise UserError(f"{origin}: {term.strip() or translations[0]!r} has no counterpart")
        yield single_spaced(term), list(map(single_spaced, translations))


def _rows(file: Input, sides: Sequence[Side]) -> Iterator[_Entry]:
    """Yield the term and the translation of each row of a table that is not blank."""
    return ((row[0], [row[1]]) for row in read_rows(file, sides, Reading()) if any(map(str.strip, row)))


def _is_tbx(file: Input) -> bool:
    if file.name.suffix == ".xml":
        return any(root in first_bytes(file) for root in (b"<martif", b"<tbx"))
    return file.name.suffix == ".tbx"


def _tbx_entries(file: Input, sides: Sequence[Side]) -> Iterator[_Entry]:
    """Yield each source term of a TBX file of version 2 or 3, with the target terms of its concept."""
    languages: dict[str, None] = {}
    count = 0
    for concept in elements(file, ["termEntry", "conceptEntry"], None):
        sections = [child for child in concept.iter("{*}langSet", "{*}langSec")]
        tags = [section.get(XML_LANG) or section.get("lang") or "" for section in sections]
        languages |= dict.fromkeys(tags)
        sources, targets = ([term for n in side.candidates(tags) for term in _terms_in(sections[n])] for side in sides)
        allowed = [text for text, status in sorted(targets, key=_rank) if not status.startswith(_NOT_TO_BE_USED)]
        for text, _ in sources if allowed else ():
            count += 1
            yield text, allowed
    if not count:
        wanted = " and ".join(side.column or side.lang or side.role.name for side in sides)
        raise ColumnsUnclear(
            f"{file} has no concept in both {wanted}. Its languages are {', '.join(languages) or 'none'}"
        )


def _terms_in(section: Any) -> Iterator[tuple[str, str]]:
    """Yield each term of one language's section of a concept, with its status in lower case."""
    for term in section.iter("{*}term"):
        notes = term.getparent().iter("{*}termNote", "{*}administrativeStatus", "{*}normativeAuthorization")
        statuses = (
            note.text or "" for note in notes if note.get("type", "Status").endswith(("Status", "Authorization"))
        )
        if text := "".join(term.itertext()).strip():
            yield text, next(statuses, "").strip().lower()


def _rank(term: tuple[str, str]) -> bool:
    """Return a key that sorts a preferred term first."""
    return not term[1].startswith("preferred")
