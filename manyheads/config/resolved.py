"""Sections of a config, completed by what follows from the rest of it and from the data.

A `Config` is what the user wrote. The data's code reads its `resolved_data`, and the model, the planner and the
exports read its `resolved_model`.
"""

from pathlib import Path
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from manyheads.config.choice import LearnsFrom, PositionsChoice, TaskChoice
from manyheads.config.data import DataConfig
from manyheads.config.model import LoraConfig, ModelConfig
from manyheads.config.policy import setting
from manyheads.config.section import CountOrZero
from manyheads.config.task_keys import check_data_suits


class DataSpec(DataConfig):
    """The `data` section, with the task that it is for."""

    task: TaskChoice = Field(TaskChoice(), exclude=True)
    from_models: Path = Field(Path(), exclude=True)  # the folder for what other models make of the corpora
    is_for_a_decoder_alone: bool = Field(False, exclude=True)
    learns_from: LearnsFrom = Field("targets", exclude=True)  # as the loss says
    reference: Path | None = Field(None, exclude=True)  # the model whose log-probabilities the examples hold

    @property
    def has_preferences(self) -> bool:
        """Whether each training example is a chosen and a rejected text."""
        return self.learns_from.startswith("preferences")

    @model_validator(mode="after")
    def _suits_its_task(self) -> Self:
        check_data_suits(self, self.task)
        return self


class WordMarks(NamedTuple):
    """The ids that move on by a word, on each side."""

    source: tuple[int, ...] = ()
    target: tuple[int, ...] = ()


class ModelSpec(ModelConfig):
    """All that is needed to build a model, but for the size of its vocabulary. A model folder stores one."""

    labels: CountOrZero = setting(0, "The count of outputs, if they are not the tokenizer's pieces.")
    # A model folder does not store these, since they follow from its task, its adapters and its tokenizer.
    two_texts: bool = Field(False, exclude=True)  # whether the task's input is a pair
    is_prompted: bool = Field(False, exclude=True)  # whether a decoder alone reads a source before its target
    lora: LoraConfig | None = Field(None, exclude=True)
    word_marks: WordMarks = Field(WordMarks(), exclude=True)

    @property
    def positions_a_side(self) -> int:
        """The most tokens in a source, and in a target. Where one sequence has both, each gets half."""
        return self.max_positions // 2 if self.is_prompted else self.max_positions

    def for_task(self, task: TaskChoice) -> Self:
        """Return the spec with what follows from the task that it is for."""
        is_prompted = task.cls.target_is_text and not self.encoder_layers
        return self.model_copy(update={"two_texts": task.cls.inputs > 1, "is_prompted": is_prompted})

    def matrix_of(self, role: str) -> str:
        """Return the name of the vocabulary matrix that serves as `source`, `target` or `output`."""
        if self.labels and role != "source":
            return "labels"
        is_own = not self.tie_embeddings or (self.tie_embeddings, role) in (("inputs", "output"), ("target", "source"))
        return role if is_own else "shared"

    @property
    def position_encodings(self) -> dict[str, PositionsChoice]:
        """The encodings of each side, by what their modules' names have after the side's."""
        if self.word_positions:
            return {"": self.positions, "_words": PositionsChoice.model_construct(name="words")}
        return {"": self.positions}
