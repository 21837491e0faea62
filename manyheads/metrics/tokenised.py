"""BLEU on Moses-tokenised text, as papers report it. It is not comparable with sacreBLEU's."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from sacrebleu.metrics import BLEU

from manyheads.config.score import Tokenised
from manyheads.data.corpora.tokenised import is_unspaced
from manyheads.errors import UserError
from manyheads.metrics.base import Lines, Metric
from manyheads.metrics.bleu import bare_code, without_gaps


def tokenise(lines: Sequence[str], lang: str, style: Tokenised) -> list[str]:
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    tokenizer = MosesTokenizer(lang)
    if style == "lower-cased":  # as Multi30k's own tokenised files were made
        normaliser = MosesPunctNormalizer(lang)
        lines = [normaliser.normalize(line.lower()) for line in lines]
    tokenised = [tokenizer.tokenize(line, return_str=True) for line in lines]
    if style == "compound-split":  # a hyphenated word counts as three
        return [re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", line) for line in tokenised]
    return tokenised


class TokenisedBleu(Metric):
    """Unsmoothed, as multi-bleu.perl's is."""

    scores = ("tokenised_bleu",)

    def check_references(self, references: Sequence[Lines]) -> None:
        if is_unspaced(references[0]):
            raise UserError(
                "tokenised BLEU needs spaces between words: leave out --tokenised, or set score.tokenised=null"
            )

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        self.check_references(references)
        lang, style = bare_code(self.lang), self.config.tokenised or "compound-split"
        found, *wanted = (tokenise(lines, lang, style) for lines in (answers, *references))
        bleu = BLEU(tokenize="none", smooth_method="none", force=True)
        score, count = bleu.corpus_score(found, without_gaps(wanted)).score, bleu.get_signature().info["nrefs"]
        signature = f"nrefs:{count}|tok:moses-{lang}|style:{style}|smooth:none|sacremoses:{version('sacremoses')}"
        return {"tokenised_bleu": score, "signature": signature}
