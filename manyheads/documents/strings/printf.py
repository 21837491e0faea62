"""The conversions of printf, as C, POSIX, Python, Go, Ruby, PHP, Objective-C, Qt and Windows write them."""

import re
from dataclasses import replace
from itertools import count

from manyheads.documents.passages import Code, Part

_AMOUNT = r"(?:\*(?:[0-9]{1,3}\$)?|[0-9]{1,9})"
_AFTER_FLAGS = rf"{_AMOUNT}?(?:\.{_AMOUNT}?)?(?:(?:hh|ll|I32|I64|[hlLqjzZt])?[A-Za-z@]|<PRI\w{{1,12}}>)"
_ARGUMENT = r"(?:[0-9]{1,3}\$|\([^()]{1,80}\)|\[[0-9]{1,3}\]|<\w{1,80}>)"
CONVERSION = rf"%{_ARGUMENT}?[-+ #0'I_]{{0,8}}{_AFTER_FLAGS}|%[!-$&-~]"
# In text that may be no format, "100% sure" and "5 % of" are prose, and "%1" is Qt's or Windows' first argument.
LIKELY_CONVERSION = "|".join(
    [
        r"%[0-9]{1,2}![\w#.*-]{1,12}!",
        r"%(?:[0-9]{1,3}\$)?#@\w{1,80}@",
        r"%[A-Z][A-Z_0-9]{2,80}%?|%\w{2,80}%(?![\w%])",
        r"%L[0-9]{1,2}",
        rf"(?!(?<=[0-9])%[A-Za-z]{{2}})%{_ARGUMENT}?[-+#0'_]{{0,8}}(?!\.[A-Z]){_AFTER_FLAGS}",
        r"(?<![0-9])(?<![0-9]\s)% [0-9.]{0,6}l{0,2}[dif](?![\w'\u2019])",
        r"%[0-9]{1,2}",
    ]
)
_UNNUMBERED = re.compile(rf"%[-+ #0'I_]*{_AFTER_FLAGS}")
_ANY = {True: re.compile(f"%%|{CONVERSION}"), False: re.compile(f"%%|%[0-9A-F]{{2}}|{LIKELY_CONVERSION}")}


def conversions_in(text: str, is_printf: bool) -> list[str]:
    """Return all the conversions of a text, whatever else they lie within."""
    return [found for found in _ANY[is_printf].findall(text) if not re.fullmatch("%%|%[0-9][A-F]", found)]


def takes_next_argument(conversion: str) -> bool:
    """Return whether a conversion takes whichever argument comes next, and does not name or number its own."""
    return bool(_UNNUMBERED.fullmatch(conversion)) and conversion != "%m"  # glibc's error message takes none


def numbered(parts: list[Part], in_order: list[Code]) -> list[Part]:
    """Return the parts with their conversions numbered, if the codes that hold them are no longer `in_order`."""
    known = set(in_order)
    if [part for part in parts if part in known] == in_order:
        return parts
    numbers = count(1)

    def with_number(match: re.Match) -> str:
        if not takes_next_argument(match[0]):
            return match[0]
        first, *after_stars = match[0][1:].split("*")  # a width or a precision of * takes an argument too
        amounts = "".join(f"*{next(numbers)}${rest}" for rest in after_stars)
        return f"%{next(numbers)}${first}{amounts}"

    replacements: dict[Part, Code] = {
        code: replace(code, content=_ANY[True].sub(with_number, code.text)) for code in in_order
    }
    return [replacements.get(part, part) for part in parts]
