"""JSON files of strings, as i18next, Flutter and browser extensions keep them. The values are translated."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from manyheads.data.corpora.columns import SOURCE, Side
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import first_bytes
from manyheads.documents.formats.base import HALF_A_CHARACTER, Edit, FileFormat
from manyheads.documents.passages import Part, as_plain_text
from manyheads.documents.strings.dialect import ANY_STRING
from manyheads.documents.strings.parser import text_from
from manyheads.errors import UserError

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_OF_A_PROGRAM = re.compile(
    r"(?:^|[_.-]|(?<=[a-z])(?=[A-Z]))(?i:ids?|uuid|key|type|kind|ur[il]|href|src|path|icon|slug|code|class|colou?r|lang"
    r"|language|locale|version|format)$"
)


class _Members(list):
    """An object's keys and values in their order. A dict would lose a key that comes twice."""


class JsonStrings(FileFormat):
    """One JSON value. Keys stay, and so do notes for translators and the values that a program reads."""

    suffixes = (".json", ".arb")
    takes_columns = True

    @classmethod
    def is_corpus(cls, file: Input) -> bool:
        return bool(re.match(rb"[\s\x80-\xff]*\[", first_bytes(file)))

    def edits(self, text: str, origin: object) -> Iterator[Edit]:
        try:
            whole = json.loads(text, object_pairs_hook=_Members, parse_int=float)
            of_an_extension = isinstance(origin, Input) and origin.path.name == "messages.json"
            messages = {"defaultMessage", "message"} if of_an_extension else {"defaultMessage"}
            strings = list(self._strings(whole, "", bool(self.reading.columns), messages))
        except json.JSONDecodeError as error:
            raise UserError(f"{origin}, line {error.lineno}: this is not JSON: {error.msg}") from None
        except RecursionError:
            raise UserError(f"{origin} is nested too deeply") from None
        self._check_choice(whole, strings, origin)
        write = partial(_as_json, text.isascii() and "\\u" in text)
        for match, (key, value) in zip(_STRING.finditer(text), strings, strict=True):
            if key == "@@locale" and self.languages[1]:
                yield Edit(*match.span(), [json.dumps(self.languages[1])])
            elif value:
                yield Edit(*match.span(), [text_from([value], match[0], write, ANY_STRING)])

    def _strings(self, value: Any, key: str, is_kept: bool, messages: set[str]) -> Iterator[tuple[str, str | None]]:
        """Yield, for each string in a value and in the file's order, its key, and its text if that is translated.

        Beside one of the keys `messages`, a description is a note for translators.
        """
        if isinstance(value, _Members):
            has_message = any(name in (*messages, "placeholders") for name, _ in value)
            for name, member in value:
                is_a_note = name.startswith(("@", "$", "//", "_comment")) or (
                    has_message and name in ("description", "placeholders")
                )
                is_chosen = name in (self.reading.columns or ())
                yield "", None
                yield from self._strings(member, name, (is_kept or is_a_note) and not is_chosen, messages)
        elif isinstance(value, list):
            for item in value:
                yield from self._strings(item, key, is_kept, messages)
        elif isinstance(value, str):
            # "type": "Type" is a label, and "type": "button" is not.
            is_a_name = _OF_A_PROGRAM.search(key) and " " not in value and not (value.istitle() and value.isalpha())
            stays = is_kept or HALF_A_CHARACTER.search(value) or (is_a_name and key not in (self.reading.columns or ()))
            yield key, None if stays else value

    def _check_choice(self, whole: Any, strings: list[tuple[str, str | None]], origin: object) -> None:
        """Refuse a `--column` that is no key, and a corpus's records without one, since all languages would change."""
        if self.reading.columns and not any(value for _, value in strings):
            raise UserError(f"{origin} has no text under the key {self.reading.columns[0]!r}")
        is_records = not isinstance(whole, _Members) and isinstance(whole, list)
        keys = list(dict.fromkeys(key for key, _ in strings[:100]))
        sources = Side(SOURCE, self.languages[0]).candidates(keys)
        if is_records and sources and not self.reading.columns:
            raise UserError(
                f"{origin} looks like a corpus: give --column {keys[sources[0]]} to translate only that key"
            )


def _as_json(is_ascii: bool, parts: list[Part]) -> str:
    return json.dumps(as_plain_text(parts), ensure_ascii=is_ascii)
