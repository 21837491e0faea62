"""The share of answers that are in another language than they should be."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from manyheads.config.score import ScoreConfig
from manyheads.data.prepare.filters import language_check
from manyheads.metrics.base import Lines, Metric


class WrongLanguage(Metric):
    scores = lower_is_better = ("wrong_language",)

    def __init__(self, lang: str, config: ScoreConfig, settings: Any = None) -> None:
        super().__init__(lang, config, settings)
        self._is_wrong = language_check(lang)

    def __call__(self, answers: Lines, references: Sequence[Lines]) -> dict[str, Any]:
        share = 100 * sum(map(self._is_wrong, answers)) / len(answers)
        return {"wrong_language": share, "signature": f"percent|lang:{self.lang}|py3langid:{version('py3langid')}"}
