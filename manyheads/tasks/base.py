"""The task's interface. `TaskData` has the half that reads rows and encodes them."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from manyheads.config.decode import DecodeConfig
from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.inputs import Row
from manyheads.data.corpora.text import single_spaced
from manyheads.data.manifest import HeldOut
from manyheads.data.task_data import TaskData
from manyheads.errors import UserError
from manyheads.metrics.base import measure
from manyheads.parallel.watchdog import patiently
from manyheads.tasks import heads
from manyheads.tasks.heads import Head
from manyheads.wording import shortened

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from torch import Tensor

    from manyheads.decoding.ensemble import Ensemble
    from manyheads.model.losses.base import Output


class Prediction(NamedTuple):
    """A model's answer to one input, with its score."""

    text: str
    score: float  # its log-probability; after a search, over the length penalty


BLANK = Prediction("", 0.0)


def two_texts(line: str) -> tuple[str, str]:
    """Return the two texts on either side of a line's tab. Refuse a line with no tab or several, unless it is blank."""
    if line.strip() and line.count("\t") != 1:
        raise UserError(f"this model takes two texts with one tab between them, and not {shortened(line)!r}")
    first, _, second = line.partition("\t")
    return single_spaced(first), single_spaced(second)


class Scored(NamedTuple):
    """A model's answers to a held-out set, and its scores there by name."""

    answers: list[str]  # one for each row, or none if the scores need none
    scores: dict[str, Any]


class Task(TaskData):
    """What a model is trained to do: its stacks and head, how it predicts, and how it is scored.

    In `predict` and `score`, every rank passes the same text and gets all the results.
    """

    stacks: ClassVar[tuple[str, ...]] = ("encoder",)
    optional_stacks: ClassVar[tuple[str, ...]] = ()  # those of them that a model may lack
    default_prompt: ClassVar[str | None] = None  # for `data.prompt`, where the model is a language model
    has_labels: ClassVar[bool] = False  # as its outputs, in place of the tokenizer's pieces
    splits_sentences: ClassVar[bool] = True  # in `translate`, between two languages
    command: ClassVar[str] = "predict"  # that uses the trained model
    accepts: ClassVar[set[str]] = {"data.subword_dropout"}  # of the config's keys that only some tasks take
    defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # by section, where they are not the schema's
    metrics: ClassVar[tuple[str, ...]] = ()  # that score its answers, the chief one first
    scores: ClassVar[tuple[str, ...]] = ()  # or else, the names of those that its own `score` gives
    lower_is_better: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise a ValueError if the rest of the config does not suit this task."""

    @classmethod
    def head(cls) -> Head:
        """Return the kind of its output. By default that follows from its stacks, and from whether it has labels."""
        if "decoder" in cls.stacks:
            return heads.TEXT_FOR_TEXT if "encoder" in cls.stacks else heads.NEXT_TOKEN
        return heads.LABEL_FOR_WORDS if cls.has_labels else heads.HIDDEN_TOKENS

    def resolve(self, model: ModelSpec, tokenizer_file: Path, labels: Sequence[str]) -> ModelSpec:
        """Return the model's spec with whatever it needs to know of the vocabulary. Most models need nothing."""
        return model

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        """Return a prediction for each line. A blank gives a blank. `first_line` numbers the lines in warnings."""
        raise NotImplementedError

    def score(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig, wanted: ScoreConfig) -> Scored:
        """Predict an answer for each held-out row, and score those against the references by the task's metrics."""
        answers = [text for text, _ in self.predict(model.between(*held_out.languages), held_out.sources, decode)]
        references = self.all_references(held_out.rows)
        sources = held_out.plain_sources(self.data.prefix, {*self.data.tags, *self.tokenizer.tags})
        measured = partial(measure, self.metrics, answers, references, held_out.target_lang, wanted, sources)
        with patiently():  # a metric may run a large model of its own
            return Scored(answers, model.models[0].grid.world.from_first(measured))

    def preference_scores(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig) -> dict[str, Any]:
        """Return the score `preferred` if the set has rejected texts, and else nothing."""
        return {}

    def references(self, row: Row) -> Sequence[str]:
        """Return a row's right answers, written as the model's are."""
        return row[1:]

    def all_references(self, rows: Sequence[Row]) -> list[Sequence[str]]:
        """Return the rows' first references, then their second, and so on, with a blank where a row has fewer."""
        return list(zip_longest(*map(self.references, rows), fillvalue=""))

    def held_out_loss(self, output: "Output") -> "Tensor":
        """Return the loss that validation and pruning measure, summed over the labels."""
        return output.cross_entropy()

    @classmethod
    def input_limit(cls, trained_length: int | None, max_positions: int) -> int:
        """Return the most tokens that a trained model is given in one example.

        A single stack divides a long text into the lengths that it knows. Two stacks take all they can.
        """
        return max_positions if len(cls.stacks) == 2 else trained_length or max_positions

    def describe_samples(self, rows: Sequence[Row], answers: Sequence[str]) -> str:
        """Return a text that shows each answer between its row's input and its reference. Later rows are left out."""
        input_heading = f"{self.nouns.input}:"
        answer_heading = f"{self.nouns.answer}:"
        return "\n\n".join(
            f"{input_heading:<13}{row[0]}\n{answer_heading:<13}{answer}\n{'reference:':<13}{self.references(row)[0]}"
            for row, answer in zip(rows, answers, strict=False)
        )
