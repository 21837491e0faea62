"""Labelled bracket scores, under the conventions of evalb with Collins's parameters."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from manyheads.data.corpora.trees import CLOSE, TOP, is_open
from manyheads.metrics.base import Lines, Metric
from manyheads.metrics.labels import f_scores

_PUNCTUATION = {",", ":", "``", "''", "."}
_SAME_LABEL = {"(PRT": "(ADVP"}
_SIGNATURE = "evalb:collins|punctuation:by-reference|lengths:all"


class BracketScores(Metric):
    """The precision, recall and F1 of parse trees' labelled brackets, with exact match and the accuracy of tags."""

    scores = ("f1", "precision", "recall", "exact_match", "tag_accuracy")

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        return bracket_scores([_symbols(tree) for tree in answers], [_symbols(tree) for tree in references[0]])


def _symbols(tree: str) -> list[str]:
    """Return a bracketed tree's linear form, in which a word and its brackets are just the tag."""
    return re.sub(r"\(([^\s()]+) [^\s()]+\)", r"\1", tree).replace(CLOSE, f" {CLOSE}").split()


def bracket_scores(found: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Return the scores of the trees `found` against those `wanted`, in per cent. Each is a list of symbols.

    The reference's tags say what is punctuation, so no sentence is skipped for a disagreement about that.
    """
    totals: Counter[str] = Counter()
    for tree, reference in zip(found, wanted, strict=True):
        tags = list(zip(_tags(tree), _tags(reference), strict=True))
        words_before = [0, *accumulate(0 if right in _PUNCTUATION else 1 for _, right in tags)]
        guessed = _brackets(tree, words_before)
        gold = _brackets(reference, words_before)
        totals.update(
            right=(guessed & gold).total(), found=guessed.total(), wanted=gold.total(), words=words_before[-1]
        )
        totals["tags"] += sum(1 for tag, right in tags if tag == right and right not in _PUNCTUATION)
        if guessed == gold:
            totals["exact"] += 1
    return f_scores(totals["right"], totals["found"], totals["wanted"]) | {
        "exact_match": 100 * totals["exact"] / len(wanted),
        "tag_accuracy": 100 * totals["tags"] / max(totals["words"], 1),
        "signature": _SIGNATURE,
        "sentences": len(wanted),
    }


def _tags(tree: Sequence[str]) -> list[str]:
    """Return a tree's part-of-speech tags, one for each word."""
    return [symbol for symbol in tree if symbol != CLOSE and not is_open(symbol)]


def _brackets(tree: Sequence[str], words_before: list[int]) -> Counter[tuple[str, int, int]]:
    """Count a tree's brackets by label, start and stop, but for the top one and any that has only punctuation.

    `words_before` has, for each place, the count of words before it that are not punctuation.
    """
    brackets: Counter[tuple[str, int, int]] = Counter()
    unclosed = []
    place = 0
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
