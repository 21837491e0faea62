"""Labelled bracket scores, under the conventions of evalb with Collins's parameters. Trees are in their linear form."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from manyheads.data.corpora.trees import CLOSE, TOP, is_open
from manyheads.metrics.labels import f_scores

_PUNCTUATION = {",", ":", "``", "''", "."}
_SAME_LABEL = {"(PRT": "(ADVP"}
_SIGNATURE = "evalb:collins|punctuation:by-reference|lengths:all"


def bracket_scores(found: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The reference's tags say what is punctuation, so no sentence is skipped for a disagreement about that."""
    totals: Counter[str] = Counter()
    for tree, reference in zip(found, wanted, strict=True):
        tags = list(zip(_tags(tree), _tags(reference), strict=True))
        words_before = [0, *accumulate(right not in _PUNCTUATION for _, right in tags)]
        ours, theirs = _brackets(tree, words_before), _brackets(reference, words_before)
        totals.update(right=(ours & theirs).total(), found=ours.total(), wanted=theirs.total(), exact=ours == theirs)
        totals.update(words=words_before[-1], tags=sum(tag == right not in _PUNCTUATION for tag, right in tags))
    return f_scores(totals["right"], totals["found"], totals["wanted"]) | {
        "exact_match": 100 * totals["exact"] / len(wanted),
        "tag_accuracy": 100 * totals["tags"] / max(totals["words"], 1),
        "signature": _SIGNATURE,
        "sentences": len(wanted),
    }


def _tags(tree: Sequence[str]) -> list[str]:
    return [symbol for symbol in tree if symbol != CLOSE and not is_open(symbol)]


def _brackets(tree: Sequence[str], words_before: list[int]) -> Counter[tuple[str, int, int]]:
    brackets: Counter[tuple[str, int, int]] = Counter()
    unclosed, place = [], 0
    for symbol in tree:
        if is_open(symbol):
            unclosed.append((_SAME_LABEL.get(symbol, symbol), words_before[place]))
        elif symbol == CLOSE:
            label, start = unclosed.pop()
            if label != TOP and start < words_before[place]:
                brackets[label, start, words_before[place]] += 1
        else:
            place += 1
    return brackets
