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
    scores = ("accuracy", *_MEASURES)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        pairs = [(found, wanted) for found, wanted in zip(answers, references[0], strict=True) if wanted]
        return label_scores(*zip(*pairs, strict=True)) | {"sentences": len(pairs)}


class TagScores(Metric):
    scores = ("span_f1", "span_precision", "span_recall", *LabelScores.scores)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        found, wanted = ([tags.split() for tags in side] for side in (answers, references[0]))
        for number, (one, other) in enumerate(zip(found, wanted, strict=True), 1):
            if len(one) != len(other):
                raise UserError(f"sentence {number} has {len(other)} words, but {len(one)} tags are given for it")
        return tagging_scores(found, wanted)


def f_scores(right: int, found: int, wanted: int) -> dict[str, float]:
    """A share of nothing is 0."""
    shares = (right / max(found, 1), right / max(wanted, 1), 2 * right / max(found + wanted, 1))
    return {name: 100 * share for name, share in zip(_MEASURES, shares, strict=True)}


def label_scores(found: Sequence[str], wanted: Sequence[str]) -> dict[str, Any]:
    """Precision, recall and F1 are means over the labels that are on either side. A blank is just wrong."""
    right = Counter(label for label, reference in zip(found, wanted, strict=True) if label == reference)
    guesses, references = Counter(found), Counter(wanted)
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
    """Those of the words' tags; and of whole spans, if the references mark any."""
    scores = label_scores(*([tag for tags in side for tag in tags] for side in (found, wanted)))
    guesses, references = (
        {(number, *span) for number, tags in enumerate(side) for span in _spans(tags)} for side in (found, wanted)
    )
    if references and all(tag == "O" or _MARKED.fullmatch(tag) for tags in wanted for tag in tags):
        of_spans = f_scores(len(guesses & references), len(guesses), len(references))
        scores |= {f"span_{name}": value for name, value in of_spans.items()}
        scores["signature"] += "|spans:conlleval"
    return scores | {"sentences": len(wanted)}


def _spans(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, start and stop, from BIO, IOB1, BIOES, BMES or BILOU. As in conlleval, a stray I- begins one."""
    kind, start = None, 0
    for place, tag in enumerate([*tags, "O"]):
        mark, new_kind = found.groups("") if (found := _MARKED.fullmatch(tag)) else ("O", None)
        if kind is not None and (mark in "BSUO" or new_kind != kind):
            yield kind, start, place
            kind = None
        if kind is None:
            kind, start = new_kind, place
        if kind is not None and mark in "ESLU":
            yield kind, start, place + 1
            kind = None
