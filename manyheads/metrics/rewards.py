"""A reward for each output: a weighted sum of metrics, which may be a user's functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manyheads.config.choice import RewardChoice
from manyheads.config.score import ScoreConfig
from manyheads.errors import UserError
from manyheads.metrics.base import Lines, Metric


class Rewards:
    """The scorer of outputs in one language. A metric for which lower is better counts against them."""

    def __init__(self, choices: Sequence[RewardChoice], lang: str | None, config: ScoreConfig) -> None:
        self._metrics: list[tuple[RewardChoice, Metric]] = [(each, each.build(lang or "", config)) for each in choices]

    def fetch(self) -> None:
        """Have each metric download what it needs, and raise if it does not work."""
        for _, metric in self._metrics:
            metric.fetch()

    def __call__(self, sources: Lines, outputs: Lines, references: Lines) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return each output's reward, and its score by each metric before the weights."""
        total = np.zeros(len(outputs))
        by_metric = {}
        for choice, metric in self._metrics:
            metric.sources = sources
            name = metric.scores[0]
            by_metric[name] = _numbers(metric.by_sentence(outputs, references), len(outputs), choice.name)
            total += by_metric[name] * (-choice.weight if name in metric.lower_is_better else choice.weight)
        return total, by_metric


def _numbers(values: Any, count: int, name: str) -> np.ndarray:
    """Return a metric's scores as an array, or refuse them unless there is a finite number for each output."""
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.shape != (count,) or not np.isfinite(numbers).all():
        raise UserError(f"the reward {name} must return a finite number for each of its {count} outputs")
    return numbers


def metric_of(function: Callable[[Lines, Lines, Lines], Sequence[float]]) -> type[Metric]:
    """Return a metric that scores sentences by a user's function of their sources, outputs and references."""

    class OfFunction(Metric):
        """The metric of one function."""

        scores = (function.__name__,)

        def by_sentence(self, answers: Lines, references: Lines) -> Sequence[float]:
            return function(list(self.sources or ()), list(answers), list(references))

    return OfFunction
