"""TMX and XLIFF, as translators' tools write them: text with codes for the formatting of the translated document."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lxml import etree

from manyheads.data.corpora.columns import SOURCE, Side
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.markup import elements
from manyheads.data.corpora.records import Record
from manyheads.errors import UserError
from manyheads.wording import plural, shortened

log = logging.getLogger(__name__)

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = [f"{{*}}{name}" for name in ("bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec", "cp")]
_FIRST_UNITS = 200
_KEY = re.compile(r"\S*(\w[._/:-]\w|[a-z][A-Z])\S*", re.ASCII)
_TYPE_OF_SPACE = re.compile(r"(?i)\b(lb|cb|pb|br|tab|nbsp|(line|new|soft)[-_ ]?(break|feed|line|return)|space)\b")
_CODE_OF_SPACE = re.compile(
    r"(?i)^\s+$|<(\w+:)?(br|cr|tab|hr|line-break)\b|</?(p|div|li|td|tr|h\d)\b|&(nbsp|#0*(9|10|13|32|160)|#xa0);"
    r"|\\(line|par|tab)\b|\\~|^(\\[nrt])+$"
)


class _Codes:
    """A remover of the inline formatting codes in one file's segments, which keeps count of them."""

    def __init__(self, file: Input) -> None:
        self._file = file
        self._count = 0
        self._example = ""

    def text_of(self, segment: Any) -> str:
        """Return a segment's text without its codes. A code that stands for a break or a space leaves a space."""
        for code in segment.iter(*_CODES):
            native = "".join(code.itertext()) or code.get("equiv-text") or code.get("equiv") or ""
            kind = " ".join(code.get(name, "") for name in ("type", "ctype", "subType"))
            if _TYPE_OF_SPACE.search(kind) or _CODE_OF_SPACE.search(native):
                code.tail = f" {code.tail or ''}"
            else:
                self._count += 1
                self._example = self._example or f"line {code.sourceline}: {shortened(native or code.tag)!r}"
        etree.strip_elements(segment, *_CODES, with_tail=False)
        return "".join(segment.itertext())

    def report(self) -> None:
        """Warn of the codes that were left out, if there were any."""
        if self._count:
            log.warning("%s: left out %s, such as %s", self._file, plural(self._count, "inline code"), self._example)


def tmx_units(file: Input, encoding: str | None) -> Iterator[Record]:
    """Yield a record for each translation unit of a TMX file, with a field for each language."""
    codes = _Codes(file)
    for unit in elements(file, ["tu"], encoding):
        fields: dict[str, str] = {}
        for variant in unit.iterfind("{*}tuv"):
            text = " ".join(map(codes.text_of, variant.iterfind("{*}seg")))
            fields.setdefault(variant.get(XML_LANG) or variant.get("lang") or "", text)
        yield f"line {unit.sourceline}", fields
    codes.report()


def xliff_units(file: Input, encoding: str | None, sides: Sequence[Side]) -> Iterator[Record]:
    """Yield a record for each unit of an XLIFF file of version 1 or 2.

    Fields are named as `source.en` and `target.de`, so a file serves in either direction.
    """
    codes = _Codes(file)
    units = elements(file, ["trans-unit", "segment"], encoding)
    wants_sources = any(side.role == SOURCE and not side.column for side in sides)
    if wants_sources:
        units = _unless_keyed(units, file)
    for unit in units:
        stated = {name: value for parent in unit.iterancestors() for name, value in parent.attrib.items()}
        langs = {
            "source": stated.get("source-language") or stated.get("srcLang"),
            "target": stated.get("target-language") or stated.get("trgLang"),
        }
        fields = {}
        for role, lang in langs.items():
            part = unit.find(f"{{*}}{role}")
            if part is not None:
                suffix = lang if _tells_apart(langs, sides) else role
                fields[f"{role}.{suffix}"] = codes.text_of(part)
        yield f"line {unit.sourceline}", fields
    codes.report()


def _unless_keyed(units: Iterator[Any], file: Input) -> Iterator[Any]:
    """Pass the units on, but refuse a file in which most of the first sources are keys, such as `menu.file.open`."""
    keys: list[str] = []

    def check(count: int) -> None:
        if 2 * len(keys) > count:
            raise UserError(
                f"{file}: its sources are the units' own keys, such as {shortened(keys[0])!r}, and not text. Give the "
                "source language's file as `source` and this one as `target`, with `columns: [target, target]`. "
                "If the keys are meant, name them in `columns`, as [source, target]"
            )

    count = 0
    for count, unit in enumerate(units, 1):
        if count <= _FIRST_UNITS:
            source = (unit.findtext("{*}source") or "").strip()
            names = {element.get(name) for element in (unit, unit.getparent()) for name in ("id", "resname", "name")}
            if source in names and _KEY.fullmatch(source):
                keys.append(source)
        if count == _FIRST_UNITS:
            check(count)
        yield unit
    check(min(count, _FIRST_UNITS))


def _tells_apart(langs: dict[str, str | None], sides: Sequence[Side]) -> bool:
    """Return whether the sides can be found by their languages, and need not be found as source and target."""
    return all(langs.values()) and all(side.lang or side.column for side in sides)
