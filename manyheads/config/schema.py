"""A whole config, and its smaller sections. Import any section from here. The defaults are the paper's."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from manyheads.config import limits, seams
from manyheads.config.choice import (
    CallbackChoice,
    LossChoice,
    MetricChoice,
    SeamChoice,
    TaskChoice,
)
from manyheads.config.corpora import folder_ending
from manyheads.config.data import AugmentConfig as AugmentConfig
from manyheads.config.data import CleanConfig as CleanConfig
from manyheads.config.data import DataConfig
from manyheads.config.data import ScoreFilter as ScoreFilter
from manyheads.config.model import LoraConfig, ModelConfig
from manyheads.config.section import (
    AbsolutePath,
    Count,
    CountOrZero,
    ExpertCount,
    Fraction,
    OneOrMore,
    Section,
    Seed,
    Width,
    some_keys_of,
    with_ending,
)
from manyheads.errors import TIMEOUT_SECONDS

Precision = Literal["fp32", "bf16", "fp16"]
Tokenised = Literal["compound-split", "lower-cased"]
BleuTokenizer = Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "flores101", "flores200", "none"]

_Tokens = Annotated[int, Field(gt=0, le=limits.MOST_TOKENS)]
_Parts = Annotated[int, Field(gt=0, le=limits.MOST_RANKS_A_NODE)]


class ParameterGroup(Section):
    parts: Annotated[OneOrMore[str], Field(min_length=1)]
    lr_scale: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class OptimizerConfig(SeamChoice):
    seam = seams.OPTIMIZERS
    name: str = "adamw"
    lr: PositiveFloat | None = None
    warmup_steps: CountOrZero = 4000
    schedule: Literal["inverse_sqrt", "linear", "cosine", "constant"] = "inverse_sqrt"
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: PositiveFloat = 1e-9
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: NonNegativeFloat | None = None
    groups: OneOrMore[ParameterGroup] = ()
    ema_decay: Fraction = 0.0
    base_width: Width | None = None

    @model_validator(mode="after")
    def _has_one_average(self) -> Self:
        if self.ema_decay and "average" in self.cls.state:
            raise ValueError(f"{self.name} averages the weights itself: set optimizer.ema_decay=0")
        if self.ema_decay and "weights" in self.cls.state:
            raise ValueError(f"optimizer.ema_decay stores `weights`, so {self.name} needs another name for its state")
        return self


class TrackerConfig(Section, extra="allow"):
    """One of accelerate's trackers. Other keys go to it as they are."""

    name: str

    @model_validator(mode="before")
    @classmethod
    def _by_name_alone(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class SparsityConfig(Section):
    share: Annotated[float, Field(gt=0, lt=1)]
    start: CountOrZero = 0
    end: Count
    every: Count = 100

    def share_at(self, step: int) -> float:
        return self.share * (1 - (1 - (step - self.start) / (self.end - self.start)) ** 3)

    @model_validator(mode="after")
    def _takes_some_steps(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"train.sparsity.end={self.end} must come after its start, {self.start}")
        return self


class RoutesConfig(Section):
    """The kernels that a GPU is to take, where the user names one. The others are then not tried."""

    attention: Literal["tiles", "flash", "padded"] | None = None
    expert_products: Literal["grouped", "looped"] | None = None
    loss_products: Literal["fp32_output", "plain"] | None = None


class TrainConfig(Section):
    steps: Count = 100_000
    batch_tokens: _Tokens = 25_000
    micro_batch_tokens: _Tokens = 8192
    loss: LossChoice = LossChoice()
    label_smoothing: Fraction = 0.1
    z_loss: NonNegativeFloat = 0.0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    fp8: bool = False
    compile: bool = True
    graphs: bool = True
    routes: RoutesConfig = RoutesConfig()
    log_every: Count = 50
    trackers: OneOrMore[TrackerConfig] = (TrackerConfig(name="tensorboard"),)
    callbacks: OneOrMore[CallbackChoice] = ()
    layer_norms_every: CountOrZero = 500
    samples: CountOrZero = 5
    profile: tuple[Count, Count] | None = None
    validate_every: CountOrZero = 1000
    valid_beam: Annotated[int, Field(ge=0, le=limits.MOST_BEAM)] = 1
    best_by: str = "bleu"
    patience: Count | None = None
    checkpoint_every: CountOrZero = 1000
    checkpoint_minutes: PositiveFloat | None = None
    checkpoint_copy_gib: NonNegativeFloat = 8
    keep_checkpoints: Count = 5
    keep_optimizer_every: Count | None = None
    sparsity: SparsityConfig | None = None
    max_skipped_steps: Count = 25
    outlier_deviations: PositiveFloat | None = None
    rollbacks: CountOrZero = 0
    init_from: AbsolutePath | None = None
    freeze: OneOrMore[str] = ()
    lora: LoraConfig | None = None
    always_learn: tuple[str, ...] | None = None  # by default what `init_from` lacks, which is settled as a run begins

    @property
    def ranks_by(self) -> str:
        """Without decoding, validation has only the loss."""
        return self.best_by if self.valid_beam else "loss"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key in ("freeze", "lora"):
            if getattr(self, key) and not self.init_from:
                raise ValueError(f"train.{key} keeps weights as they start, so it needs train.init_from")
        if self.fp8 and self.precision == "fp16":
            raise ValueError("train.fp8 works beside bf16, and not beside train.precision=fp16")
        if self.rollbacks and not self.checkpoint_every:
            raise ValueError("train.rollbacks goes back to a checkpoint of train.checkpoint_every, so that cannot be 0")
        if (every := self.keep_optimizer_every) and (not self.checkpoint_every or every % self.checkpoint_every):
            raise ValueError(f"train.keep_optimizer_every={every} must be a multiple of train.checkpoint_every")
        if self.profile and self.profile[0] > self.profile[1]:
            raise ValueError(f"train.profile={list(self.profile)} must be a first step and a last one")
        return self


class ParallelConfig(Section):
    auto: bool = False  # `parallel: auto` for short
    tensor: _Parts = 1
    pipeline: _Parts = 1
    data: Annotated[int, Field(gt=0, le=limits.MOST_RANKS)] | Literal["auto"] = "auto"
    expert: Annotated[ExpertCount, Field(gt=0)] = 1
    sequence: bool = False
    virtual_stages: _Parts = 1
    zero: Annotated[int, Field(ge=1, le=3)] = 1
    shard_group: Annotated[int, Field(ge=2, le=limits.MOST_RANKS)] | None = None
    offload: bool = False
    activation_checkpointing: bool = False
    activation_gib: PositiveFloat | None = None
    recomputed: tuple[int, ...] = Field((), exclude=True)  # the layers that the launcher chooses for that budget
    cuts: list[Count] | None = None
    timeout_seconds: Annotated[float, Field(gt=0, le=limits.MOST_SECONDS)] = TIMEOUT_SECONDS

    @property
    def refinements(self) -> dict[str, Any]:
        """The keys that divide a layout's ranks or work further, where they are set."""
        return self.model_dump(include={"expert", "sequence", "virtual_stages", "shard_group"}, exclude_defaults=True)

    @property
    def summary(self) -> str:
        return ", ".join([f"ZeRO {self.zero}", *(f"{key}={str(on).lower()}" for key, on in self.refinements.items())])

    @property
    def stages(self) -> int:
        """Over all the ranks of a pipeline."""
        return self.pipeline * self.virtual_stages

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.activation_gib and self.activation_checkpointing:
            raise ValueError(
                "parallel.activation_checkpointing recomputes every layer, and parallel.activation_gib only as many "
                "as it must: set one of them"
            )
        return self


class AverageConfig(Section):
    last: Count = 5
    best: Count | None = None


SAMPLING_KEYS = ("temperature", "top_k", "top_p", "mbr")


class DecodeConfig(Section):
    beam: Annotated[int, Field(gt=0, le=limits.MOST_BEAM)] = 4
    length_penalty: Annotated[float, Field(ge=0, le=10)] = 0.6
    length_penalty_form: Literal["paper", "power"] = "paper"
    max_extra_tokens: CountOrZero = 50
    min_tokens: CountOrZero = 0
    max_tokens: Count | None = None
    no_repeat_ngram: CountOrZero = 0
    early_stopping: bool | Literal["never"] = "never"
    batch_size: _Tokens = 64
    temperature: PositiveFloat | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Seed = 1
    mbr: Annotated[int, Field(ge=2, le=limits.MOST_SAMPLES)] | None = None

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"decode.min_tokens={self.min_tokens} is over decode.max_tokens={self.max_tokens}")
        return self

    @property
    def samples(self) -> bool:
        return bool(self.temperature or self.top_k or self.top_p or self.mbr)

    def penalty(self, length: int) -> float:
        """What the log-probability of this many tokens is divided by."""
        return ((5 + length) / 6 if self.length_penalty_form == "paper" else length) ** self.length_penalty

    def searching(self, beam: int) -> Self:
        return self.model_copy(update={"beam": beam} | dict.fromkeys(SAMPLING_KEYS))


class ScoreConfig(Section):
    tokenize: BleuTokenizer | None = None  # by the language
    ter: bool = False
    confidence: bool = False
    tokenised: Tokenised | None = None
    metrics: OneOrMore[MetricChoice] = ()

    def metrics_beside(self, own: Sequence[str]) -> list[MetricChoice]:
        """A task's own metrics, and then those that these settings add."""
        switched_on = [name for name, is_on in {"ter": self.ter, "tokenised_bleu": self.tokenised}.items() if is_on]
        names = [*own, *switched_on] if "bleu" in own else own  # the two switches are for translations
        return list(
            {choice.name: choice for choice in (*(MetricChoice(name=n) for n in names), *self.metrics)}.values()
        )


CHANGEABLE = {  # in the course of a run
    "data": ("train", "temperature", "pair_temperature", "subword_dropout"),
    "model": ("dropout",),
    "optimizer": ("lr", "warmup_steps", "schedule", "decay_fraction"),
    "train": ("batch_tokens", "label_smoothing"),
}
_DataChanges: Any = some_keys_of(DataConfig, CHANGEABLE["data"], "_DataChanges")
_ModelChanges: Any = some_keys_of(ModelConfig, CHANGEABLE["model"], "_ModelChanges")
_OptimizerChanges: Any = some_keys_of(OptimizerConfig, CHANGEABLE["optimizer"], "_OptimizerChanges")
_TrainChanges: Any = some_keys_of(TrainConfig, CHANGEABLE["train"], "_TrainChanges")


class Phase(Section):
    """Settings that hold from the step after this one."""

    after: Count
    data: _DataChanges = _DataChanges()
    model: _ModelChanges = _ModelChanges()
    optimizer: _OptimizerChanges = _OptimizerChanges()
    train: _TrainChanges = _TrainChanges()

    def changes(self, section: str) -> dict[str, Any]:
        given = getattr(self, section)
        return {key: getattr(given, key) for key in given.model_fields_set}

    def __str__(self) -> str:
        sections = self.model_dump(mode="json", exclude={"after"}, exclude_none=True).items()
        return ", ".join(
            f"{name}.{key}={json.dumps(value)}" for name, values in sections for key, value in values.items()
        )


class Config(Section):
    format: Annotated[int, Field(ge=1, le=1)] = 1
    imports: OneOrMore[str] = ()
    task: TaskChoice = TaskChoice()
    run_dir: AbsolutePath
    seed: Seed = 1
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    parallel: ParallelConfig = ParallelConfig()
    average: AverageConfig = AverageConfig()
    decode: DecodeConfig = DecodeConfig()
    score: ScoreConfig = ScoreConfig()
    phases: OneOrMore[Phase] = ()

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
        changes: dict[str, dict[str, Any]] = {name: {} for name in CHANGEABLE}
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

    def with_labels(self, count: int) -> Self:
        """For building the model, once the data has shown how many labels there are."""
        return self.model_copy(update={"model": self.model.model_copy(update={"labels": count})})

    @model_validator(mode="before")
    @classmethod
    def _follows_the_task(cls, values: Any) -> Any:
        """The task has its defaults, and leaves out a stack that it does not use. So any size serves any task."""
        if not isinstance(values, dict):
            return values
        try:
            choice = TaskChoice.model_validate(values.get("task", {}))
        except ValidationError:  # it is reported with the other keys' mistakes
            return values
        fixed: dict[str, dict[str, Any]] = {
            "data": {"task": choice},
            "model": {f"{stack}_layers": 0 for stack in ("encoder", "decoder") if stack not in choice.cls.stacks},
        }
        task = choice.cls
        chief = (
            (task.scores or MetricChoice(name=task.metrics[0]).cls.scores)[0] if task.scores or task.metrics else "loss"
        )
        defaults = task.defaults | {"train": {"best_by": chief} | task.defaults.get("train", {})}
        return values | {
            section: defaults.get(section, {}) | given | fixed.get(section, {})
            for section in {*fixed, *defaults}
            if isinstance(given := values.get(section, {}), dict)
        }

    @model_validator(mode="after")
    def _sections_know_what_they_need(self) -> Self:
        if self.model.lora not in (None, self.train.lora):
            raise ValueError("LoRA is a way to train: set train.lora, and not model.lora")
        data = self.data.model_copy(update={"from_models": Path(f"{self.data_dir}-from-models")})
        model = self.model.model_copy(update={"lora": self.train.lora, "two_texts": self.task.cls.inputs > 1})
        return self.model_copy(update={"model": model, "data": data})

    @model_validator(mode="after")
    def _phases_follow_one_another(self) -> Self:
        if (steps := [phase.after for phase in self.phases]) != sorted(set(steps)):
            raise ValueError(f"each of the phases must come after a later step than the last, and not after {steps}")
        for phase, settings in zip(self.phases, self.after(0)[1:], strict=True):
            if not phase.changes("data"):
                continue
            data = DataConfig.model_validate(dict(settings.data))
            if data.unmixed.train != self.data.unmixed.train and (isinstance(data.valid, int) or not data.train):
                raise ValueError(
                    "a change of data.train needs some corpora, and data.valid must not be held out of them"
                )
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        for stack in self.task.cls.stacks:
            if not getattr(self.model, f"{stack}_layers"):
                raise ValueError(f"task={self.task} needs model.{stack}_layers of 1 or more")
        if self.model.word_positions and "model.word_positions" not in self.task.cls.accepts:
            raise ValueError(f"model.word_positions is not for task={self.task}")
        if not (self.task.cls.metrics or self.task.cls.scores):
            raise ValueError(f"task={self.task} must name its `metrics`, or the `scores` that it gives itself")
        if self.train.sparsity and (
            self.train.lora or self.optimizer.ema_decay or self.optimizer.name == "schedule_free"
        ):
            raise ValueError(
                "train.sparsity prunes the weights that learn, so it cannot go with LoRA or an average of them"
            )
        self.task.cls.check(self)
        if self.decode.mbr and self.task.cls.command != "translate":
            raise ValueError(f"decode.mbr is not for task={self.task}")
        if self.score.metrics and not self.task.cls.metrics:
            raise ValueError(f"task={self.task} is scored without answers, so it takes no score.metrics")
        if self.model.labels:
            raise ValueError("model.labels is counted from the data: leave it out, and list any labels as data.labels")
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
