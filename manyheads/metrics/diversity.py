"""How varied generated text is, in per cent of its runs of words. It needs no references."""

from collections.abc import Sequence
from typing import Any

from manyheads.metrics.base import Lines, Metric


def _runs(text: str, size: int) -> list[tuple[str, ...]]:
    words = text.split()
    return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]


class Diversity(Metric):
    """`distinct_N` is over all the texts (Li et al., 2016), and `repetition` within each (Welleck et al., 2020)."""

    scores, lower_is_better = ("distinct_1", "distinct_2", "distinct_3", "repetition"), ("repetition",)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        runs = {size: [run for text in answers for run in _runs(text, size)] for size in (1, 2, 3)}
        repeats = [1 - len(set(own)) / len(own) for text in answers if (own := _runs(text, 4))]
        scores = {f"distinct_{size}": 100 * len(set(own)) / max(len(own), 1) for size, own in runs.items()}
        return scores | {"repetition": 100 * sum(repeats) / max(len(repeats), 1), "signature": "tok:spaces|repeat:4"}
