"""ROUGE's F1 by Google's rouge-score, against whichever of a document's summaries is nearest."""

from collections.abc import Sequence
from importlib.metadata import version
from statistics import fmean
from types import SimpleNamespace
from typing import Any
from unicodedata import normalize

import regex

from manyheads.data.corpora.languages import language_code
from manyheads.data.corpora.tokenised import UNSPACED
from manyheads.metrics.base import Lines, Metric, by_row


def _words(text: str) -> list[str]:
    return regex.findall(rf"(?V1)[{UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--[{UNSPACED}]]+", normalize("NFC", text).lower())


class Rouge(Metric):
    scores = ("rouge1", "rouge2", "rougeL")

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        """Its own tokeniser knows only the letters and the stems of English."""
        from rouge_score.rouge_scorer import RougeScorer

        is_latin = fmean(word.isascii() for text in references[0] for word in _words(text) or [""]) > 0.5
        is_english = language_code(self.lang) == language_code("en") if self.lang else is_latin
        scorer = RougeScorer(self.scores, True, tokenizer=None if is_english else SimpleNamespace(tokenize=_words))
        found = [scorer.score_multi(right, answer) for answer, right in by_row(answers, references)]
        signature = f"f1|refs:best|tok:{'porter' if is_english else 'words'}|rouge-score:{version('rouge-score')}"
        means = {name: 100 * fmean(each[name].fmeasure for each in found) for name in self.scores}
        return means | {"signature": signature, "sentences": len(found)}
