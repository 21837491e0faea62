"""What every task does with a model. As with an ensemble, every rank passes the same text and gets all the results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from manyheads.config.schema import Config, DecodeConfig
from manyheads.data.corpora.inputs import Row
from manyheads.data.manifest import HeldOut
from manyheads.data.tasks.base import Task
from manyheads.decoding.ensemble import Ensemble


class Prediction(NamedTuple):
    text: str
    score: float  # its log-probability; a tree's is over the length penalty


BLANK = Prediction("", 0.0)


class Verdict(NamedTuple):
    answers: list[str]  # one for each row, or none if the scores need none
    scores: dict[str, Any]


@dataclass(frozen=True)
class Solver(ABC):
    ensemble: Ensemble
    task: Task

    @abstractmethod
    def answer(self, lines: Sequence[str], decode: DecodeConfig, first_line: int = 1) -> list[Prediction]:
        """One for each line. A blank gives a blank."""

    @abstractmethod
    def judge(self, held_out: HeldOut, config: Config) -> Verdict: ...

    @staticmethod
    def reference(row: Row) -> str:
        """The right answer, written as the model's is."""
        return row[1]
