"""The task's interface. `TaskData` has the half that reads rows and encodes them."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from manyheads.config.schema import Config, DecodeConfig, ScoreConfig
from manyheads.data.corpora.inputs import Row
from manyheads.data.corpora.text import single_spaced
from manyheads.data.manifest import HeldOut
from manyheads.data.task_data import TaskData
from manyheads.errors import UserError
from manyheads.metrics.base import measure
from manyheads.parallel.watchdog import patiently
from manyheads.wording import shortened

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from torch import Tensor

    from manyheads.decoding.ensemble import Ensemble
    from manyheads.model.losses.base import Output


class Prediction(NamedTuple):
    text: str
    score: float  # its log-probability; after a search, over the length penalty


BLANK = Prediction("", 0.0)


def two_texts(line: str) -> tuple[str, str]:
    if line.strip() and line.count("\t") != 1:
        raise UserError(f"this model takes two texts with one tab between them, and not {shortened(line)!r}")
    first, _, second = line.partition("\t")
    return single_spaced(first), single_spaced(second)


class Scored(NamedTuple):
    answers: list[str]  # one for each row, or none if the scores need none
    scores: dict[str, Any]


class Task(TaskData):
    """In `predict` and `score`, every rank passes the same text and gets all the results."""

    stacks: ClassVar[tuple[str, ...]] = ("encoder",)
    has_labels: ClassVar[bool] = False  # as its outputs, in place of the tokenizer's pieces
    head: ClassVar[str | None] = None  # its kind in transformers, if that does not follow from the rest
    splits_sentences: ClassVar[bool] = True  # in `translate`, between two languages
    berts_transform: ClassVar[str | None] = None  # `model.output_transform`, when it is fine-tuned from BERT
    command: ClassVar[str] = "predict"  # that uses the trained model
    accepts: ClassVar[set[str]] = {"data.subword_dropout"}  # of the config's keys that only some tasks take
    defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # by section, where they are not the schema's
    metrics: ClassVar[tuple[str, ...]] = ()  # that score its answers, the chief one first
    scores: ClassVar[tuple[str, ...]] = ()  # or else, the names of those that its own `score` gives
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    nouns: ClassVar[tuple[str, str, str]] = ("sentence", "input", "prediction")  # for a row, its input and its answer

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise a ValueError if the rest of the config does not suit this task."""

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        """One for each line. A blank gives a blank."""
        raise NotImplementedError

    def score(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig, wanted: ScoreConfig) -> Scored:
        answers = [text for text, _ in self.predict(model.between(*held_out.languages), held_out.sources, decode)]
        references = self.all_references(held_out.rows)
        prefixes = {*self.data.tags, *self.tokenizer.tags}
        sources = [
            " ".join(word for word in text.removeprefix(self.data.prefix or "").split() if word not in prefixes)
            for text in held_out.sources
        ]
        measured = partial(measure, self.metrics, answers, references, held_out.target_lang, wanted, sources)
        with patiently():  # a metric may run a large model of its own
            return Scored(answers, model.models[0].grid.world.from_first(measured))

    def references(self, row: Row) -> Sequence[str]:
        """The right answers, written as the model's are."""
        return row[1:]

    def all_references(self, rows: Sequence[Row]) -> list[Sequence[str]]:
        """A list for each right answer, with a blank where a row has fewer."""
        return list(zip_longest(*map(self.references, rows), fillvalue=""))

    def held_out_loss(self, output: "Output") -> "Tensor":
        """For validation and pruning, summed over the labels."""
        return output.cross_entropy()

    def word_marks(self) -> dict[str, np.ndarray] | None:
        """For `model.word_positions`: by side and id, 1 for a token that moves on by a word."""
        return None

    @classmethod
    def input_limit(cls, trained_length: int | None, max_positions: int) -> int:
        """A single stack divides a long text into the lengths that it knows. Two stacks take all they can."""
        return max_positions if cls.stacks[1:] else trained_length or max_positions

    def describe_samples(self, rows: Sequence[Row], answers: Sequence[str]) -> str:
        """The first rows, as many as there are answers."""
        given, answered = (f"{noun}:" for noun in self.nouns[1:])
        return "\n\n".join(
            f"{given:<13}{row[0]}\n{answered:<13}{answer}\n{'reference:':<13}{self.references(row)[0]}"
            for row, answer in zip(rows, answers, strict=False)
        )
