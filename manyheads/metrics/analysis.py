"""Where systems differ: on which lengths of sentence, on how rare words, and on which sentences most of all."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from manyheads.data.corpora.stems import word_spans
from manyheads.metrics.base import Metric
from manyheads.metrics.bleu import Chrf
from manyheads.metrics.contest import Contest, System

_LENGTHS = (0, 10, 20, 30, 40, 50, 60)  # at which each bucket begins
_FREQUENCIES = (0, 1, 2, 5, 10, 100, 1000)


class Bucket(NamedTuple):
    """Some sentences or some words, and each system's score on them."""

    label: str
    size: int
    scores: list[float]


class Change(NamedTuple):
    """One sentence, with the baseline's score on it and another system's."""

    row: int
    before: float
    after: float


def words_of(text: str) -> list[str]:
    """Return a text's words in lower case, without its punctuation."""
    words = (text[start:stop] for start, stop in word_spans(text))
    return [word.casefold() for word in words if word[0].isalnum()]


def first_references(contest: Contest) -> list[str]:
    """Return each sentence's first reference that is not blank."""
    return [next(filter(str.strip, row), "") for row in zip(*contest.references, strict=True)]


def by_length(contest: Contest, metric: Metric) -> list[Bucket]:
    """Return the systems' scores on the sentences of each range of lengths, in words of the reference."""
    rows: list[list[int]] = [[] for _ in _LENGTHS]
    for row, reference in enumerate(first_references(contest)):
        rows[_bucket_of(len(words_of(reference)), _LENGTHS)].append(row)
    return [
        Bucket(label, len(some), [contest.score(metric, system, some) for system in contest.systems])
        for label, some in zip(_labels_of(_LENGTHS), rows, strict=True)
        if some
    ]


def word_frequencies(contest: Contest, corpus: Iterable[str]) -> Counter[str]:
    """Count in a corpus the words that the references or the systems have."""
    texts = chain(first_references(contest), *(system.lines for system in contest.systems))
    wanted = {word for text in texts for word in words_of(text)}
    return Counter(word for line in corpus for word in words_of(line) if word in wanted)


def by_frequency(contest: Contest, frequencies: Counter[str]) -> list[Bucket]:
    """Return the systems' F1 on the words of each range of frequencies. A word is right if its reference has it."""
    references = [Counter(words_of(text)) for text in first_references(contest)]

    def totals(sentences: Iterable[Counter[str]]) -> Counter[int]:
        words = chain.from_iterable(sentence.elements() for sentence in sentences)
        return Counter(_bucket_of(frequencies[word], _FREQUENCIES) for word in words)

    wanted = totals(references)
    labels = _labels_of(_FREQUENCIES)
    buckets = {place: Bucket(labels[place], wanted[place], []) for place in sorted(wanted)}
    for system in contest.systems:
        sentences = [Counter(words_of(line)) for line in system.lines]
        written = totals(sentences)
        right = totals(sentence & reference for sentence, reference in zip(sentences, references, strict=True))
        for place, bucket in buckets.items():
            bucket.scores.append(200 * right[place] / (written[place] + wanted[place]))
    return list(buckets.values())


def ranking_metric(contest: Contest) -> Metric:
    """Return the metric for single sentences: the first that the user added, or else chrF, which suits them."""
    added = (metric for metric in contest.metrics for choice in contest.wanted.metrics if type(metric) is choice.cls)
    return next(added, None) or Chrf(contest.lang, contest.wanted)


def changes(contest: Contest, metric: Metric, system: System) -> tuple[list[Change], list[Change]]:
    """Return the sentences on which a system gains over the baseline, and those on which it loses, largest first."""
    baseline = contest.systems[0]
    found = [
        Change(row, contest.score(metric, baseline, [row]), contest.score(metric, system, [row]))
        for row, reference in enumerate(first_references(contest))
        if reference and system.lines[row] != baseline.lines[row]
    ]
    found.sort(key=lambda change: -abs(change.after - change.before))
    risen = [change for change in found if change.after > change.before]
    fallen = [change for change in found if change.after < change.before]
    return (fallen, risen) if metric.scores[0] in metric.lower_is_better else (risen, fallen)


def _bucket_of(value: int, starts: Sequence[int]) -> int:
    return bisect_right(starts, value) - 1


def _labels_of(starts: Sequence[int]) -> list[str]:
    """Return a phrase for each of the ranges that begin at these numbers."""
    closed = [f"{start:,}" if stop == start + 1 else f"{start:,} to {stop - 1:,}" for start, stop in pairwise(starts)]
    return [*closed, f"{starts[-1]:,} or more"]
