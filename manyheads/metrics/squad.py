"""SQuAD 1.1's exact match and F1, against whichever of a question's answers is nearest."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from manyheads.data.corpora.languages import language_code
from manyheads.data.corpora.tokenised import UNSPACED, is_unspaced
from manyheads.metrics.base import Lines, Metric, by_row


def _words(text: str) -> list[str]:
    """Return a text's words as SQuAD compares them: in lower case, without ASCII punctuation or English articles."""
    without_punctuation = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(an?|the)\b", " ", without_punctuation).split()


def _words_and_characters(text: str) -> list[str]:
    """Return a text's words as MLQA compares Chinese ones.

    No punctuation of any script counts, and each unspaced character is a word.
    """
    bare = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
    return _words(re.sub(f"([{UNSPACED}])", r" \1 ", bare))


def _f1(found: list[str], right: list[str]) -> float:
    """Return the F1, from 0 to 1, of the words that two answers share. Two empty answers agree."""
    if not (found or right):
        return 1
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right))


class Squad(Metric):
    """The F1 of words and the exact match of answers to questions, in per cent."""

    scores = ("f1", "exact_match")

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        by_characters = language_code(self.lang) in ("zh", "ja") or is_unspaced(references[0])
        words = _words_and_characters if by_characters else _words
        rows = [(words(answer), list(map(words, right))) for answer, right in by_row(answers, references)]
        return {
            "f1": 100 * fmean(max(_f1(found, reference) for reference in right) for found, right in rows),
            "exact_match": 100 * fmean(found in right for found, right in rows),
            "signature": "squad:1.1|refs:best|tok:char" if by_characters else "squad:1.1|refs:best",
            "sentences": len(rows),
        }
