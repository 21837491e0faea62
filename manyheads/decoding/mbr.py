"""Minimum Bayes risk: of some samples, the one with the best mean chrF against them all."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from manyheads.metrics.sentence_chrf import ORDERS, f_score


def mean_chrf(texts: Sequence[str]) -> np.ndarray:
    """Return each text's mean chrF as the hypothesis, with each of the texts in turn as the reference."""
    distinct = Counter(texts)
    precision, recall, orders = np.zeros((3, len(distinct), len(distinct)))
    for order in ORDERS:
        counts = _counts(["".join(text.split()) for text in distinct], order)
        matches = np.stack([np.minimum(row, counts).sum(1) for row in counts])
        sizes = counts.sum(1)
        precision += matches / sizes.clip(1)[:, None]
        recall += matches / sizes.clip(1)
        orders += np.outer(sizes, sizes) > 0
    scores = f_score(precision, recall, orders)
    means = dict(zip(distinct, scores @ np.array(list(distinct.values())) / len(texts), strict=True))
    return np.array([means[text] for text in texts])


def _counts(texts: list[str], order: int) -> np.ndarray:
    """Return how often each text has each character n-gram of this order: [texts, the n-grams of any]."""
    columns: dict[str, int] = {}
    columns_by_text = []
    for text in texts:
        ngrams = [text[start : start + order] for start in range(len(text) - order + 1)]
        columns_by_text.append([columns.setdefault(ngram, len(columns)) for ngram in ngrams])
    return np.stack([np.bincount(np.array(row, np.int64), minlength=len(columns)) for row in columns_by_text])
