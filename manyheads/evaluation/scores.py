"""BLEU and chrF from sacreBLEU, with their signatures."""

import re
from collections.abc import Sequence
from typing import TypedDict

from sacrebleu.metrics import BLEU, CHRF

from manyheads.errors import UserError


class Scores(TypedDict):
    bleu: float
    chrf: float
    signature: str
    chrf_signature: str
    sentences: int


def bleu_metric(lang: str) -> BLEU:
    """sacreBLEU picks its tokeniser by the bare language code, and takes `zh-CN` for a language with spaces."""
    code = re.split("[-_]", lang.lower())[0]
    try:
        return BLEU(trg_lang=code, force=True)
    except RuntimeError:
        raise UserError(f"BLEU for {lang} needs a word segmenter: pip install 'sacrebleu[{code}]'") from None


def score(hypotheses: Sequence[str], references: Sequence[Sequence[str]], lang: str) -> Scores:
    """`references` holds one list for each reference translation."""
    if not hypotheses:
        raise UserError("there are no sentences to score")
    if any(len(reference) != len(hypotheses) for reference in references):  # sacreBLEU would score the shortest
        raise UserError(f"{len(hypotheses)} translations, but {[len(lines) for lines in references]} reference lines")
    bleu, chrf = bleu_metric(lang), CHRF()
    return Scores(
        bleu=bleu.corpus_score(hypotheses, references).score,
        chrf=chrf.corpus_score(hypotheses, references).score,
        signature=str(bleu.get_signature()),
        chrf_signature=str(chrf.get_signature()),
        sentences=len(hypotheses),
    )


def describe(scores: Scores) -> str:
    return f"BLEU {scores['bleu']:.2f}  {scores['signature']}\nchrF {scores['chrf']:.2f}  {scores['chrf_signature']}"
