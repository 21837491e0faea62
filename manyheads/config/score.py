"""The `score` section of a config."""

from collections.abc import Sequence
from typing import Literal

from manyheads.config.choice import MetricChoice
from manyheads.config.policy import setting
from manyheads.config.section import (
    OneOrMore,
    Section,
)

Tokenised = Literal["compound-split", "lower-cased"]
BleuTokenizer = Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "flores101", "flores200", "none"]


class ScoreConfig(Section):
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
        """A task's own metrics, and then those that these settings add."""
        switched_on = [name for name, is_on in {"ter": self.ter, "tokenised_bleu": self.tokenised}.items() if is_on]
        names = [*own, *switched_on] if "bleu" in own else own  # the two switches are for translations
        return list(
            {choice.name: choice for choice in (*(MetricChoice(name=n) for n in names), *self.metrics)}.values()
        )
