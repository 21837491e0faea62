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
    """Return a text's words in lower case, in any script. In one without spaces, each character is a word."""
    return regex.findall(rf"(?V1)[{UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--[{UNSPACED}]]+", normalize("NFC", text).lower())


class Rouge(Metric):
    """The F1 of ROUGE-1, ROUGE-2 and ROUGE-L, in per cent."""

    scores = ("rouge1", "rouge2", "rougeL")

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        """Return the mean scores over the answers that have a reference.

        rouge-score's own tokeniser knows only the letters and the stems of English, so other languages get `_words`.
        """
        from rouge_score.rouge_scorer import RougeScorer

        is_latin = fmean(word.isascii() for text in references[0] for word in _words(text) or [""]) > 0.5
        is_english = language_code(self.lang) == language_code("en") if self.lang else is_latin
        scorer = RougeScorer(self.scores, True, tokenizer=None if is_english else SimpleNamespace(tokenize=_words))
        results = [scorer.score_multi(right, answer) for answer, right in by_row(answers, references)]
        signature = f"f1|refs:best|tok:{'porter' if is_english else 'words'}|rouge-score:{version('rouge-score')}"
        means = {name: 100 * fmean(result[name].fmeasure for result in results) for name in self.scores}
        return means | {"signature": signature, "sentences": len(results)}
