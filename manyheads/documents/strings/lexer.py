"""The tokens of a string. Each is a regular form; what nests or pairs is left to the parser."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import regex

from manyheads.documents.passages import SLOT_END, SLOT_START
from manyheads.documents.strings import printf
from manyheads.documents.strings.dialect import Dialect
from manyheads.documents.tags import TAG

_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,80}"
_AT_START = r"(?<![\w/\\.~@$-])"
_IN_PATH = r"[A-Za-z0-9_.*+~@=-]"
_PATH_END = r"(?<![.])"
_IN_ADDRESS = rf"""[^\s<>"{{}}%\\`{SLOT_START}\u3000-\u303f\uff00-\uffef]"""
_WITH_SPACES = r"[\w()-]{1,40}+(?: [\w()-]{1,40}+){1,2}"
_FILE_NAME = r"[A-Za-z0-9_*-]{2,80}(?:\.[a-z][a-z0-9]{1,7}){1,3}"

# The program's own syntax, which a translation must have just as its source does.
_SYNTAX = {
    "slot": rf"{SLOT_START}[0-9]+{SLOT_END}",
    "variable": (
        r"\$t\([^()\ufdd0]{1,200}\)|"  # i18next's nested key
        rf"\$\({_NAME}\)|\$(?![A-Z]{{1,3}}[0-9]){_NAME}\$?"
        r"|(?<!\w)\$[1-9](?![\w,.]?[0-9]|\w| [a-z]{0,2}[mbr]illion)"
        r"|(?<!\S):[a-z][a-z_]{2,40}\b"
    ),
    "brace": r"'[{}]'|[$%#]?\{|\}",
    "apostrophes": "''",
    "escaped_break": r"(?:\\[nrt])++",
    "escape": r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^\w\s\ufdd0])",
    "entity": r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][\w.]{0,40});",
    "control": r"\x1b\[[0-9;]{0,20}[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f]",
    "code_span": r"``[^`\n]{1,400}``|`[^`'\s]{1,400}'|`[^`\n]{1,400}`",
    "comment": r"<!--.{0,400}?-->",
    "tag": TAG,
    "bracketed": r"<[^\s<>=0-9%{$\ufdd0](?:[^<>\n%{\ufdd0]{0,80}[^\s<>%{\ufdd0])?>",
}
_COUNTS = r"(?:\{[0-9, ]{1,20}\}|[\[\]] ?(?:-?Inf|-?[0-9]{1,9}|\*) ?, ?(?:\+?Inf|-?[0-9]{1,9}|\*) ?[\[\]])"
_MARKDOWN = {
    "bar": rf"\|++(?: ?{_COUNTS})?|\A{_COUNTS}(?=[^|]*+\|)",  # between the plural forms of Symfony, Laravel and Vue
    "link_start": r"!?\[",
    "link_end": r"\]\((?:[^()\n]|\([^()\n]{0,200}\)){0,2000}+\)",
    "bracket_end": r"\]",
    "emphasis": (
        r"(?<![\w*])\*{1,3}(?=[^\s*])|(?<=[^\s*])\*{1,3}(?![\w*])"
        r"|(?<!\w)_(?=[^\W_]+(?:[^\w]|_(?!\w)))|(?<=[^\s_])_(?!\w)"
    ),
}
# Words that are not language. They are copied, and a translation may have more of them.
LITERALS = {
    "address": (
        rf"(?:\b[a-z][a-z0-9+]{{1,12}}://|\bwww\.|\bmailto:)(?:(?!\]\(){_IN_ADDRESS}|PERCENT)*(?<![.,;:!?)\]'*_»”])"
        r"|(?<![\w.+-])[A-Za-z0-9_.+-]{0,64}@[A-Za-z][A-Za-z0-9_-]{0,64}(?:\.[A-Za-z0-9-]{1,64}){0,8}"
    ),
    "path": (
        rf"{_AT_START}(?:~|\.{{1,2}})?(?:/{_IN_PATH}{{1,255}}{_PATH_END})+/?"
        rf"|{_AT_START}(?:[A-Za-z]:|\\)"
        rf"(?:\\(?:{_WITH_SPACES}(?=\\)|{_WITH_SPACES}\.[a-z]{{2,4}}\b|{_IN_PATH}{{0,255}}{_PATH_END}))+"
        rf"|{_AT_START}(?:{_IN_PATH}{{1,255}}+/){{0,20}}{_FILE_NAME}(?![A-Za-z0-9])(?:\(\))?"
        rf"|{_AT_START}\*?\.[a-z][a-z0-9]{{1,20}}\b"
    ),
    "option": (
        r"""(?<![^\s\[(|'"\u2018\u201c/,])"""
        r"(?:--[a-z][A-Za-z0-9-]{0,80}(?:=[^\s%{\ufdd0]{0,80}[\w>])?|-[A-Za-z]\b)"
        r"|(?<=\S )(?<!\b(?:und|oder|sowie|bzw\.|en|och|og|ja) )-[a-z]{2,30}\b"  # but not as in `Textein- und -ausgabe`
    ),
    "identifier": (
        r"(?<![A-Za-z0-9_])(?:_{0,2}[A-Za-z0-9]{1,80}+"
        r"(?:(?!<[\w:.-]++(?:\s*+/?>|\s++[\w:-]++\s*+=))(?:_{1,2}|::|[<>=]=?)[A-Za-z0-9]{1,80}+){1,20}_{0,2}(?:\(\))?"
        r"|__[a-z]{1,40}__|[A-Za-z][A-Za-z0-9]{0,80}+\(\))"
    ),
    "emoji": r"(?:(?=\p{Emoji_Presentation}|\p{Extended_Pictographic}\ufe0f|[0-9#*]\ufe0f\u20e3)\X)++",
    "space": r"\s{2,}+|[^\S \xa0\u202f\u2009]",
}
_NUMBER_SIGN = {"number_sign": "'#'|#"}


class Token(NamedTuple):
    """Some characters of a string that are not plain text."""

    name: str
    start: int
    stop: int


@cache
def _pattern(has_markup: bool, is_printf: bool, has_number_sign: bool) -> regex.Pattern:
    """Return the pattern of any one token. Of those that begin at one place, the first listed is taken."""
    forms = {"percent": "%%", "conversion": printf.CONVERSION if is_printf else printf.LIKELY_CONVERSION}
    forms |= _SYNTAX | LITERALS | (_MARKDOWN if has_markup else {}) | (_NUMBER_SIGN if has_number_sign else {})
    forms["conversion"] = rf"(?!%\{{)(?:{forms['conversion']})"
    forms["address"] = forms["address"].replace("PERCENT", "(?!)" if is_printf else "%[0-9A-F]{2}")
    return regex.compile("|".join(f"(?P<{name}>{form})" for name, form in forms.items()))


def next_token(string: str, start: int, dialect: Dialect) -> Token | None:
    """Return the first token of the string that begins at `start` or later, if there is one."""
    pattern = _pattern(dialect.has_markup, dialect.is_printf, dialect.has_number_sign)
    matches = (match for match in pattern.finditer(string, start) if match[0] not in dialect.own_tokens)
    return next((Token(str(match.lastgroup), *match.span()) for match in matches), None)


def tokens_of(string: str, dialect: Dialect) -> Iterator[Token]:
    """Yield all the tokens of a string, those within braces too."""
    done = 0
    while token := next_token(string, done, dialect):
        yield token
        done = token.stop
