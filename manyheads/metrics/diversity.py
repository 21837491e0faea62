"""How varied generated text is, in per cent of its runs of words. It needs no references."""

from collections.abc import Sequence
from typing import Any

from manyheads.metrics.base import Lines, Metric


def _runs(text: str, size: int) -> list[tuple[str, ...]]:
    """Return each run of `size` words in the text."""
    words = text.split()
    return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]


class Diversity(Metric):
    """The share of n-grams that are distinct, and the share of 4-grams that are repeats.

    `distinct_N` is over all the texts (Li et al., 2016), and `repetition` within each (Welleck et al., 2020).
    """

    scores = ("distinct_1", "distinct_2", "distinct_3", "repetition")
    lower_is_better = ("repetition",)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for size in (1, 2, 3):
            runs = [run for text in answers for run in _runs(text, size)]
            scores[f"distinct_{size}"] = 100 * len(set(runs)) / max(len(runs), 1)
        repeats = []
        for text in answers:
            if runs := _runs(text, 4):
                repeats.append(1 - len(set(runs)) / len(runs))
        return scores | {"repetition": 100 * sum(repeats) / max(len(repeats), 1), "signature": "tok:spaces|repeat:4"}
