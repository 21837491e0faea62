"""A whole config: what the user wrote, with the defaults of the rest. Each section has a file of its own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    ValidationError,
    model_validator,
)

from manyheads.config.average import AverageConfig
from manyheads.config.choice import (
    TaskChoice,
)
from manyheads.config.corpora import folder_ending
from manyheads.config.data import DataConfig
from manyheads.config.decode import DecodeConfig
from manyheads.config.model import ModelConfig
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.parallel import ParallelConfig
from manyheads.config.phases import PHASE_KEYS, Phase
from manyheads.config.policy import setting
from manyheads.config.resolved import DataSpec, ModelSpec
from manyheads.config.score import ScoreConfig
from manyheads.config.section import (
    AbsolutePath,
    OneOrMore,
    Section,
    Seed,
    with_ending,
)
from manyheads.config.task_keys import check_data_suits, check_model_suits, with_task_defaults
from manyheads.config.train import TrainConfig


class Config(Section):
    format: Annotated[int, Field(ge=1, le=1)] = setting(1, "The version of this schema.")
    imports: OneOrMore[str] = setting(
        (), "Modules of yours to import, if the model of `train.init_from` needs them.", on_resume="free"
    )
    task: TaskChoice = setting(TaskChoice(), "What the model learns: one of the built-in tasks, or your own class.")
    run_dir: AbsolutePath = setting(
        ..., "The run folder. By default it is `runs/` and the config's name.", on_resume="free"
    )
    seed: Seed = setting(1, "The seed of the initial weights, the order of the sentences and dropout.")
    data: DataConfig = setting(DataConfig(), "The corpora, and how they are prepared.")
    model: ModelConfig = setting(ModelConfig(), "The shape of the model.")
    optimizer: OptimizerConfig = setting(OptimizerConfig(), "The optimizer and its schedule.")
    train: TrainConfig = setting(TrainConfig(), "The steps, and what is logged, validated and saved.")
    parallel: ParallelConfig = setting(
        ParallelConfig(), "How the run is divided between ranks. This changes only speed and memory.", on_resume="free"
    )
    average: AverageConfig = setting(
        AverageConfig(), "The checkpoints whose mean is the run's model.", on_resume="free"
    )
    decode: DecodeConfig = setting(DecodeConfig(), "How outputs are searched for or sampled.", on_resume="free")
    score: ScoreConfig = setting(ScoreConfig(), "The scores that `evaluate` reports.", on_resume="free")
    phases: OneOrMore[Phase] = setting(
        (), "A list of planned changes, each with the step that it comes `after`.", on_resume="free"
    )

    @property
    def data_dir(self) -> Path:
        return self.data.dir or self.run_dir / "data"

    @property
    def scores(self) -> dict[str, bool]:
        """The names of this run's scores, the chief one first, and whether lower is better."""
        scorers = [self.task.cls, *(metric.cls for metric in self.score.metrics_beside(self.task.cls.metrics))]
        return {name: name in scorer.lower_is_better for scorer in scorers for name in scorer.scores}

    def at(self, step: int) -> Self:
        """The settings of this step. Other corpora have a data folder of their own, and other weights need none."""
        return next(self._settings_after(step - 1))

    def after(self, step: int) -> list[Self]:
        """Return the settings of the steps that follow this one, in turn."""
        return list(self._settings_after(step))

    def _settings_after(self, step: int) -> Iterator[Self]:
        changes: dict[str, dict[str, Any]] = {name: {} for name in PHASE_KEYS}
        lists = [self.data.unmixed.train]  # of corpora, each once
        for phase in self.phases:
            if phase.after > step:
                yield self._changed_by(changes, lists)
            for name, so_far in changes.items():
                so_far |= phase.changes(name)
            if "train" in phase.data.model_fields_set:
                corpora = self.data.model_copy(update={"train": phase.data.train}).unmixed.train
                lists += [] if corpora in lists else [corpora]
        yield self._changed_by(changes, lists)

    def _changed_by(self, changes: dict[str, dict[str, Any]], lists: list[list]) -> Self:
        sections = {name: getattr(self, name).model_copy(update=keys) for name, keys in changes.items()}
        config = self.model_copy(update=sections | {"phases": ()})
        if "train" not in changes["data"] or (corpora := config.data.unmixed.train) == lists[0]:
            return config
        ending = folder_ending(corpora, lists[1:], self.data_dir)
        store = self.data.store and with_ending(self.data.store, ending)
        places = {"dir": Path(f"{self.data_dir}{ending}"), "store": store}
        return config.model_copy(update={"data": config.data.model_copy(update=places)})

    @property
    def resolved_data(self) -> DataSpec:
        """The `data` section, with what it needs of the others."""
        from_models = Path(f"{self.data_dir}-from-models")
        return DataSpec.model_construct(**dict(self.data), task=self.task, from_models=from_models)

    def resolved_model(self, labels: int = 0) -> ModelSpec:
        """Return the model that this config trains, on data that has this many labels."""
        two_texts = self.task.cls.inputs > 1
        return ModelSpec.model_construct(**dict(self.model), labels=labels, two_texts=two_texts, lora=self.train.lora)

    @model_validator(mode="before")
    @classmethod
    def _follows_the_task(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        try:
            task = TaskChoice.model_validate(values.get("task", {}))
        except ValidationError:  # it is reported with the other keys' mistakes
            return values
        return with_task_defaults(values, task)

    @model_validator(mode="after")
    def _phases_follow_one_another(self) -> Self:
        if (steps := [phase.after for phase in self.phases]) != sorted(set(steps)):
            raise ValueError(f"each of the phases must come after a later step than the last, and not after {steps}")
        for phase, settings in zip(self.phases, self.after(0)[1:], strict=True):
            if not phase.changes("data"):
                continue
            data = DataConfig.model_validate(dict(settings.data))
            check_data_suits(data, self.task)
            if data.unmixed.train != self.data.unmixed.train and (isinstance(data.valid, int) or not data.train):
                raise ValueError(
                    "a change of data.train needs some corpora, and data.valid must not be held out of them"
                )
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        check_data_suits(self.data, self.task)
        check_model_suits(self.model, self.task)
        if not (self.task.cls.metrics or self.task.cls.scores):
            raise ValueError(f"task={self.task} must name its `metrics`, or the `scores` that it gives itself")
        self.task.check(self)
        if self.decode.mbr and self.task.cls.command != "translate":
            raise ValueError(f"decode.mbr is not for task={self.task}")
        if self.score.metrics and not self.task.cls.metrics:
            raise ValueError(f"task={self.task} is scored without answers, so it takes no score.metrics")
        if self.train.best_by not in ("loss", *self.scores):
            raise ValueError(f"train.best_by={self.train.best_by} must be one of loss, {', '.join(self.scores)}")
        if self.data.max_length > self.model.max_positions:
            raise ValueError(
                f"data.max_length={self.data.max_length} is over model.max_positions={self.model.max_positions}"
            )
        validates = self.data.valid and self.train.validate_every
        for key, value in {"train.patience": self.train.patience, "average.best": self.average.best}.items():
            if value and not validates:
                raise ValueError(f"{key} needs validation scores: set data.valid and train.validate_every")
        return self
