"""Minimum Bayes risk: of some samples, the one with the best mean chrF against them all."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

_ORDERS, _BETA = range(1, 7), 2  # as in sacreBLEU


def mean_chrf(texts: Sequence[str]) -> np.ndarray:
    """Of each text as the hypothesis, with each in turn as the reference."""
    distinct = Counter(texts)
    precision, recall, orders = np.zeros((3, len(distinct), len(distinct)))
    for order in _ORDERS:
        counts = _counts(["".join(text.split()) for text in distinct], order)
        matches, sizes = np.stack([np.minimum(own, counts).sum(1) for own in counts]), counts.sum(1)
        precision += matches / sizes.clip(1)[:, None]
        recall += matches / sizes.clip(1)
        orders += np.outer(sizes, sizes) > 0
    scores = 100 * (1 + _BETA**2) * precision * recall / (orders * (_BETA**2 * precision + recall)).clip(1e-16)
    means = dict(zip(distinct, scores @ np.array(list(distinct.values())) / len(texts), strict=True))
    return np.array([means[text] for text in texts])


def _counts(texts: list[str], order: int) -> np.ndarray:
    """[texts, the n-grams of any]"""
    columns: dict[str, int] = {}
    found = [
        [columns.setdefault(text[n : n + order], len(columns)) for n in range(len(text) - order + 1)] for text in texts
    ]
    return np.stack([np.bincount(np.array(own, np.int64), minlength=len(columns)) for own in found])
