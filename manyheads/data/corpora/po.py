"""gettext's PO files: their entries, with the place of each field, and their finished translations as a corpus."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.languages import is_other_language
from manyheads.data.corpora.text import read_whole
from manyheads.errors import UserError
from manyheads.wording import shortened

_STRING = r'"(?:[^"\\\n]|\\[abfnrtv"\\]|\\[0-3]?[0-7]{1,2}|\\x[0-9a-fA-F]{2}|\\\r?\n)*+"'
_TOKEN = re.compile(
    rf"\s*+(?:(?P<comment>#[^\r\n]*)|(?P<keyword>msgctxt|msgid_plural|msgid|msgstr(?:\[[0-9]+\])?|domain)"
    rf"(?P<strings>(?:\s*+{_STRING})++)|\Z)"
)
_ESCAPES = {ord(character): f"\\{letter}" for character, letter in zip('\a\b\f\n\r\t\v"\\', 'abfnrtv"\\', strict=True)}
_ESCAPES = {code: f"\\{code:03o}" for code in range(32)} | _ESCAPES


class Field(NamedTuple):
    """The value of one keyword of an entry, and where the keyword and its strings lie in the file."""

    value: str
    start: int
    stop: int


@dataclass
class Entry:
    """One message with its translations."""

    line: int = 1  # of its first field
    flags: set[str] = field(default_factory=set)
    fields: dict[str, Field] = field(default_factory=dict)

    @property
    def translations(self) -> list[Field]:
        """Its `msgstr`, or one for each plural form."""
        return [found for keyword, found in self.fields.items() if keyword.startswith("msgstr")]

    @property
    def is_header(self) -> bool:
        return not self.fields["msgid"].value and "msgctxt" not in self.fields

    @property
    def settings(self) -> dict[str, str]:
        """The values of a header by their names."""
        lines = (line.partition(":") for line in self.translations[0].value.split("\n"))
        return {name.strip(): value.strip() for name, _, value in lines if name}


def po_entries(text: str, origin: object) -> Iterator[Entry]:
    """Yield the entries of a PO file, but for the obsolete ones, which are comments. Refuse a malformed file."""
    entry = Entry()
    line = 1
    done = 0
    while True:
        token = _TOKEN.match(text, done)
        rest = "" if token else text[done:]
        start = (
            token.start(token.lastgroup.replace("strings", "keyword"))
            if token and token.lastgroup
            else len(text) - len(rest.lstrip())
        )
        line += text.count("\n", done, start)
        if not token:
            raise UserError(f"{origin}, line {line}: this is not PO: {shortened(rest.lstrip().splitlines()[0])!r}")
        keyword = token["keyword"] or ""
        if entry.translations and not keyword.startswith("msgstr"):
            yield entry
            entry = Entry()
        if not token.lastgroup:
            break
        if keyword and keyword != "domain":
            if keyword in entry.fields or (keyword.startswith("msgstr") and "msgid" not in entry.fields):
                raise UserError(f"{origin}, line {line}: each msgid must be followed by its msgstr")
            entry.line = entry.line if entry.fields else line
            entry.fields[keyword] = Field(_value(token["strings"], f"{origin}, line {line}"), start, token.end())
        elif token[0].lstrip().startswith("#,"):
            entry.flags |= {flag.strip() for flag in token["comment"][2:].split(",")}
        elif token[0].lstrip().startswith("#~"):  # the flags were an obsolete entry's
            entry.flags = set()
        line += text.count("\n", start, token.end())
        done = token.end()
    if entry.fields:
        raise UserError(f"{origin}, line {entry.line}: this msgid has no msgstr")


def _value(strings: str, where: str) -> str:
    """Return the text that some quoted strings spell together."""
    escaped = "".join(string[1:-1] for string in re.findall(_STRING, strings)).replace("\\\r\n", "")
    try:
        return codecs.escape_decode(escaped.encode())[0].decode()
    except UnicodeError:
        raise UserError(f"{where}: its escapes spell bytes that are not UTF-8") from None


def as_po_strings(value: str, newline: str) -> str:
    """Return a text as quoted strings, with one for each of its lines, as gettext's tools write it."""
    lines = re.findall(r"[^\n]*\n|[^\n]+", value)
    strings = ["", *lines] if len(lines) != 1 else lines
    return newline.join(f'"{string.translate(_ESCAPES)}"' for string in strings)


def po_rows(file: Input, sides: Sequence[Side], encoding: str | None) -> Iterator[Placed]:
    """Yield each finished translation with its message. A fuzzy one is a guess, and is left out.

    The file's `Language` says which of the sides has the translations. A single side gets the messages if it is an
    input, or if its column is `msgid`.
    """
    has_messages = [side.column in ("msgid", "1") if side.column else side.role.is_input for side in sides]
    for entry in po_entries(read_whole(file, encoding), file):
        if entry.is_header:
            has_messages = _by_language(entry.settings.get("Language"), sides, has_messages, file)
            continue
        forms = [form.value for form in entry.translations] if "fuzzy" not in entry.flags else [""]
        pairs = [(entry.fields["msgid"].value, forms[0])]
        if "msgid_plural" in entry.fields:  # of three or more forms, none is simply the plural
            plural = entry.fields["msgid_plural"].value
            pairs = {1: [(plural, forms[0])], 2: [*pairs, (plural, forms[-1])]}.get(len(forms), [])
        for message, translation in pairs:
            if translation or len(sides) == 1:
                yield Place(file, f"line {entry.line}"), tuple(message if has else translation for has in has_messages)


def _by_language(lang: str | None, sides: Sequence[Side], has_messages: list[bool], file: Input) -> list[bool]:
    """Return which sides get the messages, given the translations' language. Refuse a file of neither language."""
    if len(sides) != 2 or any(side.column for side in sides) or not is_other_language(lang, sides[1].lang):
        return has_messages
    if is_other_language(lang, sides[0].lang):
        raise UserError(f"{file} has translations into {lang}, and not into {sides[0].lang} or {sides[1].lang}")
    return [False, True]
