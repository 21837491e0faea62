"""Accuracy, precision, recall and F1 of labels and of tagged spans, in per cent."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from manyheads.errors import UserError
from manyheads.metrics.base import Lines, Metric

_MEASURES = ("precision", "recall", "f1")
_MARKED = re.compile(r"([BIMESLU])(?:-(.*))?")


class LabelScores(Metric):
    """The accuracy, and the macro-averaged precision, recall and F1, of one label for each text."""

    scores = ("accuracy", *_MEASURES)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        pairs = [(found, wanted) for found, wanted in zip(answers, references[0], strict=True) if wanted]
        return label_scores(*zip(*pairs, strict=True)) | {"sentences": len(pairs)}


class TagScores(Metric):
    """The scores of one tag for each word: those of the tags, and those of the spans that they mark."""

    scores = ("span_f1", "span_precision", "span_recall", *LabelScores.scores)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        found, wanted = ([tags.split() for tags in side] for side in (answers, references[0]))
        for number, (tags_found, tags_wanted) in enumerate(zip(found, wanted, strict=True), 1):
            if len(tags_found) != len(tags_wanted):
                raise UserError(
                    f"sentence {number} has {len(tags_wanted)} words, but {len(tags_found)} tags are given for it"
                )
        return tagging_scores(found, wanted)


def f_scores(right: int, found: int, wanted: int) -> dict[str, float]:
    """Return precision, recall and F1 in per cent, from the counts of things right, found and wanted.

    A share of nothing is 0.
    """
    shares = (right / max(found, 1), right / max(wanted, 1), 2 * right / max(found + wanted, 1))
    return {name: 100 * share for name, share in zip(_MEASURES, shares, strict=True)}


def label_scores(found: Sequence[str], wanted: Sequence[str]) -> dict[str, Any]:
    """Return the accuracy, precision, recall and F1 of the labels `found` against those `wanted`, in per cent.

    Precision, recall and F1 are means over the labels that are on either side. A blank is just wrong.
    """
    right = Counter(label for label, reference in zip(found, wanted, strict=True) if label == reference)
    guesses = Counter(found)
    references = Counter(wanted)
    by_label = {
        label: f_scores(right[label], guesses[label], references[label])
        for label in sorted((guesses | references).keys() - {""})
    }
    return {
        "accuracy": 100 * right.total() / len(wanted),
        **{name: fmean(scores[name] for scores in by_label.values()) for name in _MEASURES},
        "signature": f"average:macro|labels:{len(by_label)}",
        "by_label": by_label,
    }


def tagging_scores(found: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Return the scores of each sentence's tags, word by word; and of whole spans, if the references mark any."""
    scores = label_scores([tag for tags in found for tag in tags], [tag for tags in wanted for tag in tags])
    guesses = _all_spans(found)
    references = _all_spans(wanted)
    if references and all(tag == "O" or _MARKED.fullmatch(tag) for tags in wanted for tag in tags):
        of_spans = f_scores(len(guesses & references), len(guesses), len(references))
        scores |= {f"span_{name}": value for name, value in of_spans.items()}
        scores["signature"] += "|spans:conlleval"
    return scores | {"sentences": len(wanted)}


def _all_spans(sentences: Sequence[Sequence[str]]) -> set[tuple[int, str, int, int]]:
    """Return the spans that these sentences' tags mark, each as its sentence's index, its type, start and stop."""
    return {(number, *span) for number, tags in enumerate(sentences) for span in _spans(tags)}


def _spans(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the type, start and stop of each span that tags in BIO, IOB1, BIOES, BMES or BILOU mark.

    As in conlleval, a stray I- begins one.
    """
    kind = None
    start = 0
    for place, tag in enumerate([*tags, "O"]):
        match = _MARKED.fullmatch(tag)
        mark, new_kind = match.groups("") if match else ("O", None)
        if kind is not None and (mark in "BSUO" or new_kind != kind):
            yield kind, start, place
            kind = None
        if kind is None:
            kind = new_kind
            start = place
        if kind is not None and mark in "ESLU":
            yield kind, start, place + 1
            kind = None
