"""Every config key, with its type and default. The defaults are the paper's base model."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zipfile import is_zipfile

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    Tag,
    ValidationError,
    model_validator,
)

from manyheads.config import limits, seams
from manyheads.config.choice import (
    AttentionChoice,
    CallbackChoice,
    Choice,
    FeedForwardChoice,
    LossChoice,
    MetricChoice,
    TaskChoice,
    TokenizerChoice,
)
from manyheads.config.corpora import CorpusConfig, OneFile, Synthetic, Translated, each_way
from manyheads.config.section import (
    AbsolutePath,
    Count,
    CountOrZero,
    FileName,
    Fraction,
    OneOrMore,
    Section,
    as_list,
    some_keys_of,
    with_home,
)
from manyheads.errors import TIMEOUT_SECONDS
from manyheads.wording import plural

Precision = Literal["fp32", "bf16", "fp16"]
Tokenised = Literal["compound-split", "lower-cased"]
BleuTokenizer = Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "flores101", "flores200", "none"]
Seed = Annotated[int, Field(ge=0)]

_Layers = Annotated[int, Field(ge=0, le=limits.MOST_LAYERS)]
_Experts = Annotated[int, Field(ge=0, le=limits.MOST_EXPERTS)]
_Width = Annotated[int, Field(gt=0, le=limits.MOST_WIDTH)]
_Length = Annotated[int, Field(ge=2, le=limits.MOST_WIDTH)]
_Tokens = Annotated[int, Field(gt=0, le=limits.MOST_TOKENS)]
_Parts = Annotated[int, Field(gt=0, le=limits.MOST_RANKS_A_NODE)]

# No others, and no chains: some of fsspec's file systems run programs, or unpickle what they find.
_STORE_PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs", "http", "https", "file")


def _store_address(address: str) -> str:
    if address.partition("://")[0] not in _STORE_PROTOCOLS or "://" not in address or "::" in address:
        raise ValueError(
            f"data.store={address} must be one address of {', '.join(_STORE_PROTOCOLS)}: s3://bucket/folder"
        )
    return address.rstrip("/")


def _without_nulls(sets: Any) -> Any:
    """`null` takes away one that is inherited, or all."""
    if isinstance(sets, dict):
        return {name: entry for name, entry in sets.items() if entry is not None}
    return {} if sets is None else sets


class ScoreFilter(Section):
    by: AbsolutePath  # a config, or a model
    least: Annotated[float, Field(lt=0)] = -6.0  # the mean log-probability of a target's tokens


class AugmentConfig(Section):
    case: Fraction = 0.0
    typos: Fraction = 0.0
    copies: Fraction = 0.0


class CleanConfig(Section):
    max_ratio: Annotated[float, Field(gt=1)] | None = 3.0
    copies: bool = True
    duplicates: bool = True
    overlap: bool = True
    language: bool = False
    script: bool = False
    numbers: bool = False
    score: ScoreFilter | None = None


def _kind_of_validation(value: Any) -> str:
    return "<several>" if isinstance(value, list) else "<count>" if str(value).lstrip("-").isdigit() else "<corpus>"


def _as_several_if_both_ways(valid: Any) -> Any:
    return each_way([valid]) if getattr(valid, "direction", None) == "both" else valid


def _tests_each_way(sets: dict[str, Any]) -> dict[str, Any]:
    return {
        key: entry
        for name, given in sets.items()
        for key, entry in zip((name, f"{name}-reversed"), each_way([given]), strict=False)
    }


_Corpora = Annotated[list[CorpusConfig], BeforeValidator(as_list), AfterValidator(each_way)]
_Validation = Annotated[
    Annotated[CorpusConfig, Tag("<corpus>")] | Annotated[_Corpora, Tag("<several>")] | Annotated[Count, Tag("<count>")],
    Discriminator(_kind_of_validation),
    AfterValidator(_as_several_if_both_ways),
]


class DataConfig(Section):
    task: TaskChoice = Field(TaskChoice(), exclude=True)  # a copy of the config's
    source_lang: str | None = None
    target_lang: str | None = None
    train: _Corpora = []
    valid: _Validation | None = None
    test: Annotated[dict[FileName, CorpusConfig], BeforeValidator(_without_nulls), AfterValidator(_tests_each_way)] = {}
    clean: CleanConfig = CleanConfig()
    augment: AugmentConfig = AugmentConfig()
    max_lost: Annotated[float, Field(ge=0, le=1)] = 0.5
    temperature: PositiveFloat = 1.0
    pair_temperature: PositiveFloat = 1.0
    target_tags: bool = False
    prefix: str | None = None
    subword_dropout: Fraction = 0.0
    both_directions: NonNegativeFloat = 0.0  # epochs
    labels: Annotated[list[str], Field(min_length=1)] | None = None
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    tokenizer: AbsolutePath | None = None
    vocab_size: Annotated[int, Field(gt=0, le=limits.MOST_PIECES)] = 37000
    vocab_type: TokenizerChoice = TokenizerChoice()
    max_length: _Length = 256
    seed: Seed = 1
    dir: AbsolutePath | None = None
    store: Annotated[str, AfterValidator(_store_address)] | None = None
    from_models: Path = Field(Path(), exclude=True)  # the folder for what other models make of the corpora

    @property
    def tags(self) -> list[str]:
        return sorted({tag for entry in self.train for tag in self.tags_of(entry)})

    @property
    def always_has_a_tag(self) -> bool:
        return bool(self.train) and all(map(self.tags_of, self.train))

    def tags_of(self, entry: Any) -> list[str]:
        return [f"<2{self.languages_of(entry)[1]}>"] * self.target_tags + [entry.tag] * bool(entry.tag)

    def languages_of(self, entry: Any) -> tuple[str | None, str | None]:
        """Of the source and the target, as the model gets them."""
        first, second = entry.source_lang or self.source_lang, entry.target_lang or self.target_lang
        return (second, first) if entry.direction == "reverse" else (first, second)

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """Those that the model takes when it is told none."""
        pairs, own = list(map(self.languages_of, self.train)), (self.source_lang, self.target_lang)
        return own if own in pairs or not pairs else pairs[0]

    @property
    def validation_sets(self) -> list[Any]:
        """There are none here if they are held out of the training data."""
        return self.valid if isinstance(self.valid, list) else [self.valid] if isinstance(self.valid, Section) else []

    @property
    def unmixed(self) -> Self:
        """Without the settings that only say how often each stored example is seen."""
        train = [entry.model_copy(update={"weight": 1.0}) for entry in self.train]
        return self.model_copy(update={"train": train, "temperature": 1.0, "pair_temperature": 1.0})

    @model_validator(mode="before")
    @classmethod
    def _knows_its_tokenizer(cls, values: Any) -> Any:
        """A tokenizer.json, or an imported model's tokenizer, is no SentencePiece model."""
        given = values.get("tokenizer") if isinstance(values, dict) else None
        if not isinstance(given, str | Path) or values.get("vocab_type", "bpe") not in ("bpe", "unigram"):
            return values
        is_theirs = Path(given).suffix.lower() == ".json" or is_zipfile(with_home(given))
        return values | {"vocab_type": "huggingface"} if is_theirs else values

    @model_validator(mode="after")
    def _held_out_sets_stay_whole(self) -> Self:
        tests = ((f"test.{name}", test) for name, test in self.test.items())
        for key, corpus in (*(("valid", each) for each in self.validation_sets), *tests):
            if getattr(corpus, "skip_ragged_rows", False) or corpus.weight != 1 or isinstance(corpus, Translated):
                raise ValueError(
                    f"data.{key}: weight, skip_ragged_rows and translated_by are for training corpora only"
                )
        return self

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        corpora = [*self.train, *self.validation_sets, *self.test.values()]
        task = self.task.cls
        needed = len(task.roles)
        for corpus in corpora:
            if isinstance(corpus, OneFile) and corpus.columns and len(corpus.columns) < needed:
                raise ValueError(
                    f"columns={corpus.columns} must name the source's column and then the target's or the label's"
                    if needed <= 2
                    else f"columns={corpus.columns} must name these in turn: {', '.join(task.roles)}"
                )
            if not task.target_is_text and len(getattr(corpus, "columns", None) or ()) > needed:
                raise ValueError(f"task={self.task} reads {plural(needed, 'column')}, and `columns` names more")
            if not isinstance(corpus, OneFile | Synthetic) and task.reads_one_file:
                raise ValueError(
                    f"task={self.task} reads one file: give it as `path`, and not as `source` and `target`"
                )
        used = {
            f"data.{key}": getattr(self, key)
            for key in ("prefix", "labels", "subword_dropout", "both_directions", "target_tags")
        } | {key: any(getattr(corpus, key, None) for corpus in corpora) for key in ("tag", "synthetic", "documents")}
        used |= {f"data.clean.{key}": getattr(self.clean, key) for key in ("language", "script", "numbers", "score")}
        used["data.augment"] = self.augment != AugmentConfig()
        used["translated_by"] = any(isinstance(corpus, Translated) for corpus in corpora)
        used["direction"] = any(corpus.direction != "forward" for corpus in corpora)
        for key, is_used in used.items():
            if is_used and key not in task.accepts:
                raise ValueError(f"{key if '.' in key else f'a corpus with `{key}`'} is not for task={self.task}")
        if self.target_tags and not all(self.languages_of(corpus)[1] for corpus in corpora):
            raise ValueError("data.target_tags needs a target_lang for each corpus")
        if self.both_directions and (self.prefix or self.tags):
            raise ValueError("data.both_directions would put the prefix or a tag in the targets: use one or the other")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("data.labels has a label twice")
        return self


class LoraConfig(Section):
    rank: _Width = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: Annotated[OneOrMore[str], Field(min_length=1)] = ("*",)
    also: OneOrMore[str] = ()  # parts that are trained in full

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class ModelConfig(Section):
    attention: AttentionChoice = AttentionChoice()
    feed_forward: FeedForwardChoice = FeedForwardChoice()
    encoder_layers: _Layers = 6
    decoder_layers: _Layers = 6
    d_model: _Width = 512
    d_ff: _Width = 2048
    heads: _Width = 8
    kv_heads: _Width | None = None
    d_k: _Width | None = None
    d_v: _Width | None = None
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    layer_drop: Fraction = 0.0
    norm: Literal["post", "pre"] = "post"
    reversible: bool = False
    norm_type: Literal["layer", "rms"] = "layer"
    norm_eps: Annotated[float, Field(gt=0, lt=1)] | None = None  # by the type
    embedding_norm: bool = False
    qk_norm: bool = False
    activation: Literal["relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"] = "relu"
    bias: bool = True  # in the feed-forward
    attention_bias: bool = False
    output_bias: bool = False
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    sinusoids: Literal["paper", "marian", "fairseq"] = "paper"
    token_types: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = 0
    start_token: Literal["bos", "pad", "eos", "last"] = "bos"
    pooling: Literal["mean", "first"] = "mean"
    output_transform: Literal["masked", "pooler"] | None = None
    word_positions: bool = False
    init: Literal["xavier", "depth_scaled"] = "xavier"
    max_positions: _Length = 1024
    tie_embeddings: bool | Literal["inputs"] = True
    scale_embeddings: bool = True
    scale_attention: bool = True
    scale_output: bool = False
    window: _Width | None = None
    global_tokens: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = 0
    random_blocks: Annotated[int, Field(ge=0, le=limits.MOST_WIDTH)] = 0
    block_size: _Width = 64
    experts: _Experts = 0
    experts_per_token: Annotated[_Experts, Field(gt=0)] = 1
    expert_every: Annotated[_Layers, Field(gt=0)] = 2
    shared_experts: _Experts = 0
    expert_dropout: Fraction = 0.0
    expert_scale: PositiveFloat = 1.0
    origin: str | None = None  # the `model_type` in transformers, if it was imported
    labels: CountOrZero = 0  # outputs that are not the tokenizer's pieces: see `Config.with_labels`
    lora: LoraConfig | None = Field(None, exclude=True)  # a copy of `train.lora`

    @property
    def epsilon(self) -> float:
        return self.norm_eps or (1e-5 if self.norm_type == "layer" else 1e-6)

    @property
    def is_gated(self) -> bool:
        return self.activation.endswith("glu")

    def matrix_of(self, role: str) -> str:
        """The name of the vocabulary matrix that serves as `source`, `target` or `output`."""
        if self.labels and role != "source":
            return "labels"
        is_own = not self.tie_embeddings or (self.tie_embeddings == "inputs" and role == "output")
        return role if is_own else "shared"

    def has_experts(self, number: int) -> bool:
        """Whether the layer with this number in its stack has them."""
        return self.experts > 0 and (number + 1) % self.expert_every == 0

    def feed_forward_of(self, number: int) -> FeedForwardChoice:
        return FeedForwardChoice(name="experts") if self.has_experts(number) else self.feed_forward

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_size(self) -> int:
        return self.d_k or self.d_model // self.heads

    @property
    def value_size(self) -> int:
        return self.d_v or self.d_model // self.heads

    @property
    def depth(self) -> int:
        """The layers that a pipeline shares out: the encoder's, the decoder's, then the output projection."""
        return self.encoder_layers + self.decoder_layers + 1

    @model_validator(mode="after")
    def _heads_have_a_size(self) -> Self:
        if self.d_model % self.heads and not (self.d_k and self.d_v):
            raise ValueError(
                f"model.heads={self.heads} does not divide model.d_model={self.d_model}: "
                "change one, or set model.d_k and model.d_v"
            )
        if self.positions == "rotary" and self.key_size % 2:
            raise ValueError(
                f"model.positions=rotary turns pairs of features, so model.d_k={self.key_size} must be even"
            )
        if self.heads % self.key_heads:
            raise ValueError(f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}")
        if self.sinusoids != "paper" and self.positions != "sinusoidal":
            raise ValueError(f"model.sinusoids={self.sinusoids} needs model.positions=sinusoidal")
        if self.sinusoids == "fairseq" and (self.d_model % 2 or self.d_model < 4):
            raise ValueError("model.sinusoids=fairseq needs an even model.d_model of 4 or more")
        if self.reversible and self.norm != "pre":
            raise ValueError("model.reversible needs model.norm=pre")
        if self.token_types and self.positions != "learned":
            raise ValueError("model.token_types needs model.positions=learned")
        if (self.global_tokens or self.random_blocks) and not self.window:
            raise ValueError("model.global_tokens and model.random_blocks add to a window: also set model.window")
        return self

    @model_validator(mode="after")
    def _experts_are_there(self) -> Self:
        if self.feed_forward.name == "experts":
            raise ValueError("model.experts and model.expert_every choose the layers with experts: set those")
        if not self.experts:
            if self.experts_per_token > 1 or self.shared_experts or self.expert_dropout:
                raise ValueError("model.experts_per_token, shared_experts and expert_dropout need model.experts")
        elif self.experts_per_token > self.experts:
            raise ValueError(f"model.experts_per_token={self.experts_per_token} is over model.experts={self.experts}")
        elif self.expert_every > max(self.encoder_layers, self.decoder_layers):
            raise ValueError(f"model.expert_every={self.expert_every} leaves no layer with experts: lower it")
        return self


class ParameterGroup(Section):
    parts: Annotated[OneOrMore[str], Field(min_length=1)]
    lr_scale: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class OptimizerConfig(Choice):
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
    base_width: _Width | None = None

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
    expert: Annotated[_Experts, Field(gt=0)] = 1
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
        return {key: value for key, value in getattr(self, section) if key in getattr(self, section).model_fields_set}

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
        config = self.model_copy(update={"phases": ()})
        for phase in (phase for phase in self.phases if phase.after < step):
            sections = {name: getattr(config, name).model_copy(update=phase.changes(name)) for name in CHANGEABLE}
            config = config.model_copy(update=sections)
        if (unmixed := config.data.unmixed.train) == self.data.unmixed.train:
            return config
        described = "".join(entry.model_dump_json(exclude_defaults=True) for entry in unmixed)
        ending = f"-{zlib.crc32(described.encode()):08x}"
        places = {"dir": Path(f"{self.data_dir}{ending}"), "store": self.data.store and self.data.store + ending}
        return config.model_copy(update={"data": config.data.model_copy(update=places)})

    def after(self, step: int) -> list[Self]:
        """The settings of the steps that follow this one, in turn."""
        return [self.at(done + 1) for done in (step, *(phase.after for phase in self.phases if phase.after > step))]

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
        return self.model_copy(update={"model": self.model.model_copy(update={"lora": self.train.lora}), "data": data})

    @model_validator(mode="after")
    def _phases_follow_one_another(self) -> Self:
        if (steps := [phase.after for phase in self.phases]) != sorted(set(steps)):
            raise ValueError(f"each of the phases must come after a later step than the last, and not after {steps}")
        for phase in self.phases:
            data = DataConfig.model_validate(dict(self.at(phase.after + 1).data))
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
        if self.task.cls.head == "QuestionAnswering" and self.train.loss.name in (
            "cross_entropy",
            "r_drop",
            "distillation",
        ):
            raise ValueError(f"task={self.task} needs train.loss=span")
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
