"""A whole config: what the user wrote, with the defaults of the rest. Each section has a file of its own."""

import math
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
from manyheads.config.loss_keys import PREFERRED, check_suits_loss
from manyheads.config.model import ModelConfig
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.parallel import ParallelConfig
from manyheads.config.phases import PHASE_KEYS, Phase
from manyheads.config.policy import setting
from manyheads.config.resolved import DataSpec, ModelSpec
from manyheads.config.score import DOCUMENT_BLEU, ScoreConfig
from manyheads.config.section import (
    AbsolutePath,
    OneOrMore,
    Section,
    Seed,
    with_ending,
)
from manyheads.config.task_keys import check_data_suits, check_model_suits, with_task_defaults
from manyheads.config.train import TrainConfig

_FEWEST_TIMED_STEPS = 16


class Config(Section):
    """All the settings of one run, checked against one another."""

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
        """The folder of the prepared data."""
        return self.data.dir or self.run_dir / "data"

    @property
    def scores(self) -> dict[str, bool]:
        """The names of this run's scores, the chief one first, and whether lower is better."""
        scorers = [self.task.cls, *(metric.cls for metric in self.score.metrics_beside(self.task.cls.metrics))]
        scores = {name: name in scorer.lower_is_better for scorer in scorers for name in scorer.scores}
        has_documents = self.data.context or any(
            getattr(entry, "names_documents", False) for entry in self.data.corpora
        )
        if has_documents and "bleu" in scores:
            scores[DOCUMENT_BLEU] = False
        names_rejected = any(getattr(corpus, "rejected", None) for corpus in self.data.corpora)
        compares = names_rejected or self.train.loss.learns_from.startswith("preferences")
        return scores | {PREFERRED: False} if compares else scores

    @property
    def level_share(self) -> float:
        """A first share of the run, of a tenth at most, in which the rate does not depend on the run's length."""
        return min(1 - self.optimizer.decay_fraction, 0.1) if self.optimizer.decays_to_the_end else 0.1

    @property
    def last_timed_step(self) -> int:
        """The step after which `train.minutes` no longer changes `train.steps`. It leaves room to shorten the run."""
        level_steps = int(0.75 * self.level_share * self.train.steps)
        return max(self.optimizer.warmup_steps, _FEWEST_TIMED_STEPS, level_steps)

    def with_steps(self, steps: int) -> Self:
        """Return this config with another `train.steps`."""
        return self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})

    def with_pace(self, steps_a_minute: float | None) -> Self:
        """Return this config with another `train.steps_a_minute`."""
        return self.model_copy(update={"train": self.train.model_copy(update={"steps_a_minute": steps_a_minute})})

    @property
    def minutes_to_time(self) -> float | None:
        """The run's `train.minutes`, as long as no pace has been timed that would give their steps."""
        return None if self.train.steps_a_minute else self.train.minutes

    def with_time_for(self, steps: float) -> Self:
        """Return this config with the `train.steps` of a run whose `train.minutes` leave time for so many."""
        return self.with_steps(math.ceil(min(max(steps, 1), self.train.most_steps or math.inf)))

    def at(self, step: int) -> Self:
        """Return the settings of this step. A phase with other corpora has a data folder of its own."""
        return next(self._settings_after(step - 1))

    def after(self, step: int) -> list[Self]:
        """Return the settings of the steps that follow this one, in turn."""
        return list(self._settings_after(step))

    def _settings_after(self, step: int) -> Iterator[Self]:
        """Yield the settings of the step after this one, and then those of each later phase."""
        changes: dict[str, dict[str, Any]] = {name: {} for name in PHASE_KEYS}
        lists = [self.data.unmixed.train]  # of corpora, each once
        for phase in self.phases:
            if phase.after > step:
                yield self._changed_by(changes, lists)
            for name, so_far in changes.items():
                so_far |= phase.changes(name)
            if "train" in phase.data.model_fields_set:
                corpora = self.data.model_copy(update={"train": phase.data.train}).unmixed.train
                if corpora not in lists:
                    lists.append(corpora)
        yield self._changed_by(changes, lists)

    def _changed_by(self, changes: dict[str, dict[str, Any]], lists: list[list]) -> Self:
        """Return this config with these changes and no phases. `lists` has each list of corpora so far."""
        sections = {name: getattr(self, name).model_copy(update=keys) for name, keys in changes.items()}
        config = self.model_copy(update=sections | {"phases": ()})
        if "train" not in changes["data"]:
            return config
        corpora = config.data.unmixed.train
        if corpora == lists[0]:
            return config
        ending = folder_ending(corpora, lists[1:], self.data_dir)
        store = self.data.store and with_ending(self.data.store, ending)
        places = {"dir": Path(f"{self.data_dir}{ending}"), "store": store}
        return config.model_copy(update={"data": config.data.model_copy(update=places)})

    @property
    def resolved_data(self) -> DataSpec:
        """The `data` section, with what it needs of the others."""
        from_models = Path(f"{self.data_dir}-from-models")
        learns_from = self.train.loss.learns_from
        return DataSpec.model_construct(
            **dict(self.data),
            task=self.task,
            from_models=from_models,
            is_for_a_decoder_alone=not self.model.encoder_layers,
            learns_from=learns_from,
            reference=self.train.init_from if learns_from == "preferences and a reference" else None,
        )

    def resolved_model(self, labels: int = 0) -> ModelSpec:
        """Return the model that this config trains, on data that has this many labels."""
        return ModelSpec.model_construct(**dict(self.model), labels=labels, lora=self.train.lora).for_task(self.task)

    @model_validator(mode="before")
    @classmethod
    def _follows_the_task(cls, values: Any) -> Any:
        """Fill in the task's defaults, ahead of the schema's."""
        if not isinstance(values, dict):
            return values
        try:
            task = TaskChoice.model_validate(values.get("task", {}))
        except ValidationError:  # it is reported with the other keys' mistakes
            return values
        return with_task_defaults(values, task)

    @model_validator(mode="after")
    def _phases_follow_one_another(self) -> Self:
        """Refuse phases that are out of order, or whose data settings are not valid."""
        steps = [phase.after for phase in self.phases]
        if steps != sorted(set(steps)):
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
        """Refuse keys of different sections that contradict one another."""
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
        if self.data.max_length > self.resolved_model().positions_a_side:
            raise ValueError(
                f"a decoder alone reads a source and its target, so data.max_length={self.data.max_length} must be at "
                f"most half of model.max_positions={self.model.max_positions}"
            )
        if self.data.longest_source > self.resolved_model().positions_a_side:
            raise ValueError(
                f"data.max_length={self.data.max_length} and data.context={self.data.context} are together over the "
                f"{self.resolved_model().positions_a_side} tokens that model.max_positions allows a source"
            )
        if self.data.context and self.train.loss.learns_from != "targets":
            raise ValueError(f"train.loss={self.train.loss.name} learns from single sentences: set data.context=0")
        if self.data.prompt and self.data.vocab_type.name != "huggingface":
            raise ValueError("data.prompt and task=instruction are for an imported model: set train.init_from")
        for settings in self.after(0):
            check_suits_loss(settings.data, self.train, self.task)
        has_short_warm_up = self.optimizer.warmup_steps < _FEWEST_TIMED_STEPS
        if self.train.minutes and self.optimizer.decays_to_the_end and has_short_warm_up:
            raise ValueError(
                f"train.minutes times the warm-up, so optimizer.warmup_steps must be at least {_FEWEST_TIMED_STEPS}"
            )
        validates = self.data.valid and self.train.validate_every
        for key, value in {"train.patience": self.train.patience, "average.best": self.average.best}.items():
            if value and not validates:
                raise ValueError(f"{key} needs validation scores: set data.valid and train.validate_every")
        return self
