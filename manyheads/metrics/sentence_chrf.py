"""The chrF of many sentences at once, as sacreBLEU gives it for each. As a reward, it is asked for at every step."""

from collections.abc import Sequence

import numpy as np

from manyheads.data.examples import positions

# As in sacreBLEU.
ORDERS = range(1, 7)
BETA = 2
_CHARACTERS = 0x110000


def sentence_chrf(answers: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """Return the chrF of each answer against its own reference."""
    count = len(answers)
    texts = ["".join(text.split()) for text in (*answers, *references)]
    lengths = np.array([len(text) for text in texts], np.int64)
    characters = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    places = np.arange(len(characters))
    left = np.repeat(lengths, lengths) - positions(lengths)  # from each place to the end of its text
    owners = np.repeat(np.arange(2 * count), lengths)
    ngrams = owners % count  # at each place, a number that only the same n-gram in the same pair has
    precision, recall, orders = np.zeros((3, count))
    for order in ORDERS:
        fits = left[places] >= order
        places = places[fits]
        kinds, ngrams = np.unique(ngrams[fits] * _CHARACTERS + characters[places + order - 1], return_inverse=True)
        is_answer = owners[places] < count
        shared = np.minimum(*(np.bincount(ngrams[side], minlength=len(kinds)) for side in (is_answer, ~is_answer)))
        pairs = np.zeros(len(kinds), np.int64)
        pairs[ngrams] = owners[places] % count
        matches = np.bincount(pairs, shared, count)
        in_answers, in_references = (lengths - order + 1).clip(0).reshape(2, -1)
        precision += matches / in_answers.clip(1)
        recall += matches / in_references.clip(1)
        orders += in_answers * in_references > 0
    return f_score(precision, recall, orders)


def f_score(precision: np.ndarray, recall: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Return chrF from the sums of precision and of recall over the orders of n-gram, and the count of those orders."""
    return 100 * (1 + BETA**2) * precision * recall / (orders * (BETA**2 * precision + recall)).clip(1e-16)
