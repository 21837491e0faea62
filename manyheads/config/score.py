"""The `score` section of a config."""

from collections.abc import Sequence
from typing import Literal

from manyheads.config.choice import MetricChoice
from manyheads.config.policy import setting
from manyheads.config.section import (
    OneOrMore,
    Section,
)

DOCUMENT_BLEU = "document_bleu"  # the name of a score that a set with documents gets

Tokenised = Literal["compound-split", "lower-cased"]
BleuTokenizer = Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "flores101", "flores200", "none"]


class ScoreConfig(Section):
    """The scores that are reported, beside the task's own."""

    tokenize: BleuTokenizer | None = setting(
        None, "The tokeniser of BLEU, in validation too. By default the target language chooses it."
    )
    ter: bool = setting(False, "Also report the translation edit rate.")
    confidence: bool = setting(False, "Also report 95% confidence intervals.")
    tokenised: Tokenised | None = setting(
        None, "`compound-split` or `lower-cased`: tokenised BLEU, as papers report it."
    )
    metrics: OneOrMore[MetricChoice] = setting(
        (),
        "A list of further metrics: `comet`, `wrong_language` or your own classes. They are computed in validation "
        "too.",
        is_secret=True,
    )

    def metrics_beside(self, own: Sequence[str]) -> list[MetricChoice]:
        """Return a task's own metrics, and then those that these settings add, each once."""
        names = list(own)
        if "bleu" in own and self.ter:  # the two switches are for translations
            names.append("ter")
        if "bleu" in own and self.tokenised:
            names.append("tokenised_bleu")
        choices = [*(MetricChoice(name=name) for name in names), *self.metrics]
        return list({choice.name: choice for choice in choices}.values())
