"""BLEU on Moses-tokenised text, as papers report it. It is not comparable with sacreBLEU's."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from sacrebleu.metrics import BLEU

from manyheads.config.schema import Tokenised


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


def tokenised_bleu(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], lang: str, style: Tokenised
) -> tuple[float, str]:
    """The score, unsmoothed as multi-bleu.perl's is, and its signature."""
    found, *wanted = (tokenise(lines, lang, style) for lines in (hypotheses, *references))
    score = BLEU(tokenize="none", smooth_method="none", force=True).corpus_score(found, wanted).score
    return score, f"nrefs:{len(wanted)}|tok:moses-{lang}|style:{style}|smooth:none|sacremoses:{version('sacremoses')}"
