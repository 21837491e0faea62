"""A text that is too long for a model, as parts that fit; and the translations of parts as one text."""

import re
from collections.abc import Callable, Sequence

# The places to divide at, the best kind first: after a sentence, after a clause, between words.
_BOUNDARIES = [
    re.compile(r"[.!?]\s+|[\u3002\uff01\uff1f]"),
    re.compile(r"[,;:]\s+|[\u3001\uff0c\uff1b]"),
    re.compile(r"\s+"),
]


def parts_of(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Divide the text near its middle, and each half again, until every part fits. Only white space is left out."""
    if len(text) < 2 or fits(text):
        return [text]
    at = _best_boundary(text)
    return [part for half in (text[:at].strip(), text[at:].strip()) if half for part in parts_of(half, fits)]


def _best_boundary(text: str) -> int:
    """Return the index at which to divide a text: the boundary of the best kind that is nearest to its middle.

    It lies in the middle three quarters, so that neither half is nearly as long as the whole.
    """
    middle = len(text) // 2
    margin = max(len(text) // 8, 1)
    for boundary in _BOUNDARIES:
        if ends := [match.end() for match in boundary.finditer(text, margin, len(text) - margin)]:
            return min(ends, key=lambda end: abs(end - middle))
    return middle


def joined(translations: Sequence[str]) -> str:
    """Join translations with spaces, leaving out the empty ones.

    Chinese and Japanese have no space after their full stops.
    """
    whole = ""
    for text in translations:
        if text:
            ends_unspaced = re.search(r"[。！？]\W*$", text)  # noqa: RUF001
            whole += text if ends_unspaced else f"{text} "
    return whole.strip()
