"""gettext's PO and POT files. Each message that has no translation gets one."""

import gettext
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from manyheads.data.corpora.languages import code_of_tag, language_code
from manyheads.data.corpora.po import Entry, as_po_strings, po_entries
from manyheads.documents.formats.base import Edit, FileFormat, newline_of
from manyheads.documents.passages import Part, Piece, Text, as_plain_text
from manyheads.documents.strings.dialect import Dialect
from manyheads.documents.strings.parser import text_from
from manyheads.errors import UserError

_PRINTF_WITH_NUMBERS = {"awk", "c", "gcc-internal", "java-printf", "javascript", "objc", "perl", "php", "tcl"}
_PRINTF = {*_PRINTF_WITH_NUMBERS, "boost", "d", "elisp", "go", "librep", "lua", "object-pascal", "python", "ruby"}
_OF_LISP = {"lisp", "scheme"}  # whose directives, such as ~A, are not known here
_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=\s*([^;]+)")
_COUNTS_TRIED = range(200)


class Po(FileFormat):
    """A catalogue of messages. A translation that is there stays, even if it is fuzzy."""

    suffixes = (".po", ".pot")
    keeps_byte_order_mark = False  # gettext refuses one

    def edits(self, text: str, origin: object) -> Iterator[Edit]:
        entries = list(po_entries(text, origin))
        newline = newline_of(text)
        header = next((entry for entry in entries if entry.is_header), None)
        stated = header.settings if header else {}
        self.check_languages(stated.get("X-Source-Language"), stated.get("Language"), origin)
        wanting = [
            entry for entry in entries if not (entry.is_header or any(form.value for form in entry.translations))
        ]
        settings = self._settings(stated, bool(wanting), any("msgid_plural" in entry.fields for entry in wanting))
        edits = [_filled(entry, settings, newline, origin) for entry in wanting if not _formats(entry) & _OF_LISP]
        header_strings = as_po_strings("".join(f"{name}: {value}\n" for name, value in settings.items()), newline)
        if not header:
            edits.append(Edit(0, 0, [f'msgid ""{newline}msgstr {header_strings}{newline}{newline}']))
        elif settings != stated:
            edits.append(Edit(*header.translations[0][1:], [f"msgstr {header_strings}"]))
        return iter(sorted(edits, key=lambda edit: edit.start))

    def _settings(self, stated: dict[str, str], has_work: bool, has_plurals: bool) -> dict[str, str]:
        """Return a header's settings, with those filled in that a template leaves open."""
        settings = dict(stated)
        lang = stated.get("Language") or self.languages[1]
        if "charset=utf-8" not in stated.get("Content-Type", "").lower():
            settings["Content-Type"] = "text/plain; charset=UTF-8"
        if lang and has_work:
            settings["Language"] = lang
        if (has_plurals or "Plural-Forms" in stated) and not _PLURAL_FORMS.search(stated.get("Plural-Forms", "")):
            settings["Plural-Forms"] = _plural_forms_of(lang)
        return settings


def _plural_forms_of(lang: str | None) -> str:
    """Return a language's usual `Plural-Forms`, or else those of English."""
    try:
        return str(get_plural(code_of_tag(language_code(lang or "en")) or "en"))
    except (UnknownLocaleError, ValueError):
        return str(get_plural("en"))


def _formats(entry: Entry) -> set[str]:
    """Return the languages of the format strings that an entry is flagged as."""
    return {flag.removesuffix("-format").removeprefix("possible-") for flag in entry.flags}


def _filled(entry: Entry, settings: dict[str, str], newline: str, origin: object) -> Edit:
    """Return the edit that gives an entry a `msgstr`, or one for each plural form."""
    formats = _formats(entry)
    dialect = Dialect(is_printf=bool(formats & _PRINTF), numbers_arguments=bool(formats & _PRINTF_WITH_NUMBERS))

    def text_of(keyword: str) -> Text:
        message = entry.fields[keyword].value
        return text_from([message], as_po_strings(message, newline), partial(_as_strings, newline), dialect)

    pieces: list[Piece] = ["msgstr ", text_of("msgid")]
    if "msgid_plural" in entry.fields:
        singular = pieces[1]
        plural = text_of("msgid_plural")
        forms = enumerate(_singular_forms(entry, settings["Plural-Forms"], origin))
        lines = [(newline, f"msgstr[{form}] ", singular if is_singular else plural) for form, is_singular in forms]
        pieces = list(chain.from_iterable(lines))[1:]
    return Edit(entry.translations[0].start, entry.translations[-1].stop, pieces)


def _singular_forms(entry: Entry, plural_forms: str, origin: object) -> list[bool]:
    """Return, for each plural form of the language, whether it takes the translation of the singular.

    The form for 1 does, unless it serves for 21 too, as in Russian, and the singular does not show its number.
    """
    count, expression = _PLURAL_FORMS.findall(plural_forms)[0]
    try:
        forms = list(map(gettext.c2py(expression.strip()), _COUNTS_TRIED))
    except (ValueError, ZeroDivisionError):
        raise UserError(f"{origin}: its Plural-Forms has an expression that cannot be read: {expression!r}") from None
    singular, plural = (re.findall("[%{$]", entry.fields[keyword].value) for keyword in ("msgid", "msgid_plural"))
    fits = int(count) > 1 and (forms.count(forms[1]) == 1 or singular == plural)
    return [fits and form == forms[1] for form in range(int(count))]


def _as_strings(newline: str, parts: list[Part]) -> str:
    return as_po_strings(as_plain_text(parts), newline)
