"""SQuAD 1.1's exact match and F1, against whichever of a question's answers is nearest."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from manyheads.metrics.base import Lines, Metric, by_row


def _words(text: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))).split()


def _f1(found: list[str], right: list[str]) -> float:
    return 2 * (Counter(found) & Counter(right)).total() / (len(found) + len(right)) if found or right else 1


class Squad(Metric):
    scores = ("f1", "exact_match")

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        rows = [(_words(answer), list(map(_words, right))) for answer, right in by_row(answers, references)]
        return {
            "f1": 100 * fmean(max(_f1(found, each) for each in right) for found, right in rows),
            "exact_match": 100 * fmean(found in right for found, right in rows),
            "signature": "squad:1.1|refs:best",
            "sentences": len(rows),
        }
