"""What can be seen to be wrong with a translation without a reference, and the count of the lines that have it."""

import re
from collections import Counter
from dataclasses import dataclass, field

from manyheads.data.prepare.filters import numbers_in
from manyheads.wording import plural

FAULTS = {
    "numbers": "with other numbers than their source",
    "placeholders": "whose placeholders or tags the model could not place",
    "terms": "with a term that had to be put in as it stands",
    "untranslated": "left untranslated",
}
_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d+(?:[.,'\u00a0\u202f ]\d{3}(?!\d))*(?:[.,]\d+)*")
_LARGEST_IN_WORDS = 20  # the source may well have spelt out a smaller number
_FEWEST_WORDS = 3  # a name or a short label is often the same in both languages


def has_other_numbers(source: str, translation: str) -> bool:
    """Return whether either side has a number that the other lacks, in any format."""
    gained = _lacking(translation, source)
    return bool(_lacking(source, translation)) or any(number > _LARGEST_IN_WORDS for number in gained)


def _lacking(text: str, other: str) -> list[float]:
    """Return the digits, as one number, of each number of a text that the other text lacks."""
    theirs = numbers_in(other)
    lacking = []
    for number in _NUMBER.findall(text):
        runs = re.findall(r"\d+", number)
        has_each_run = all(not run.strip("0") or numbers_in(run) & theirs for run in runs)
        if not (has_each_run or numbers_in("".join(runs)) & theirs):
            lacking.append(float("".join(runs)))
    return lacking


def is_untranslated(source: str, translation: str) -> bool:
    """Return whether a sentence has come back as it was, though it is too long to be the same in two languages."""
    words = re.findall(r"[^\W\d]{2,}", source.casefold())
    is_long = len(words) >= _FEWEST_WORDS or len("".join(words)) > 40
    return is_long and words == re.findall(r"[^\W\d]{2,}", translation.casefold())


@dataclass
class Tally:
    """How many lines have each fault, and the first of them."""

    counts: Counter[str] = field(default_factory=Counter)
    first_lines: dict[str, int] = field(default_factory=dict)

    def add(self, fault: str, line: int) -> None:
        """Count one line's fault."""
        self.counts[fault] += 1
        self.first_lines[fault] = min(self.first_lines.get(fault, line), line)

    def summary(self) -> str:
        """Return a sentence that tells of all the faults."""
        found = [
            f"{plural(self.counts[fault], 'line')} {phrase} (the first is line {self.first_lines[fault]:,})"
            for fault, phrase in FAULTS.items()
            if self.counts[fault]
        ]
        return f"To check: {'; '.join(found)}. --json marks each"
