"""Several systems' translations of one test set, which can be scored whole or in part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from manyheads.config.score import ScoreConfig
from manyheads.errors import UserError
from manyheads.metrics.base import Lines, Metric, check_lengths


class System(NamedTuple):
    """One system's name, and its translation of each sentence."""

    name: str
    lines: list[str]


@dataclass(frozen=True)
class Contest:
    """Some systems, of which the first is the baseline, and what they are measured against."""

    systems: Sequence[System]
    references: Sequence[Lines]
    sources: Lines | None
    lang: str
    wanted: ScoreConfig
    own_metrics: Sequence[str] = ("bleu", "chrf")  # those of the task, beside which `wanted` adds others

    def __post_init__(self) -> None:
        for system in self.systems:
            check_lengths(system.lines, self.references)
        if self.sources is not None and len(self.sources) != len(self):
            raise UserError(f"{len(self)} translations, but {len(self.sources)} sources")

    def __len__(self) -> int:
        return len(self.references[0])

    @cached_property
    def metrics(self) -> list[Metric]:
        """The task's own metrics, and then the wanted ones."""
        metrics = [choice.build(self.lang, self.wanted) for choice in self.wanted.metrics_beside(self.own_metrics)]
        for metric in metrics:
            metric.check_references(self.references)
        return metrics

    def measured(self, metric: Metric, system: System, rows: Sequence[int]) -> dict[str, Any]:
        """Return all that a metric says of a system's translations of these sentences."""
        metric.sources = None if self.sources is None else [self.sources[row] for row in rows]
        references = [[lines[row] for row in rows] for lines in self.references]
        return metric([system.lines[row] for row in rows], references)

    def score(self, metric: Metric, system: System, rows: Sequence[int]) -> float:
        """Return a metric's chief score of a system's translations of these sentences."""
        return float(self.measured(metric, system, rows)[metric.scores[0]])
