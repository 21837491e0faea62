"""The `train` section of a config. The defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from manyheads.config import limits
from manyheads.config.choice import CallbackChoice, LossChoice
from manyheads.config.model import LoraConfig
from manyheads.config.policy import setting
from manyheads.config.section import (
    AbsolutePath,
    Count,
    CountOrZero,
    Fraction,
    OneOrMore,
    Section,
    TokenCount,
)

Precision = Literal["fp32", "bf16", "fp16"]
SNAPSHOT_SHARE = 0.01  # of the time, which `snapshot_every: auto` spends


class TrackerConfig(Section, extra="allow"):
    """One of accelerate's trackers. Other keys go to it as they are."""

    name: str

    @model_validator(mode="before")
    @classmethod
    def _by_name_alone(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class SparsityConfig(Section):
    """The schedule of gradual magnitude pruning."""

    share: Annotated[float, Field(gt=0, lt=1)] = setting(..., "The share of each matrix that is zero in the end.")
    start: CountOrZero = setting(0, "The step after which pruning begins.")
    end: Count = setting(..., "The step at which the whole share is pruned.")
    every: Count = setting(100, "The steps between two prunings.")

    def share_at(self, step: int) -> float:
        """Return the share of each matrix that is zero after this step, which lies from `start` to `end`."""
        return self.share * (1 - (1 - (step - self.start) / (self.end - self.start)) ** 3)

    @model_validator(mode="after")
    def _takes_some_steps(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"train.sparsity.end={self.end} must come after its start, {self.start}")
        return self


class RoutesConfig(Section):
    """The kernels that a GPU is to take, where the user names one. The others are then not tried."""

    attention: Literal["tiles", "flash", "padded"] | None = setting(None, "The kernel for attention.")
    expert_products: Literal["grouped", "looped"] | None = setting(
        None, "The way in which the experts' matrices are multiplied."
    )
    loss_products: Literal["fp32_output", "plain"] | None = setting(
        None, "The way in which the output projection is multiplied."
    )


class TrainConfig(Section):
    """The steps of a run, and what is logged, validated and saved."""

    steps: Count = setting(100_000, "The number of updates.", on_resume="free")
    epochs: Annotated[float, Field(gt=0, le=limits.MOST_EPOCHS)] | None = setting(
        None, "The run's length in passes over the data, from which `steps` is worked out.", on_resume="free"
    )
    minutes: Annotated[float, Field(gt=0, le=limits.MOST_MINUTES)] | None = setting(
        None,
        "The run's length in minutes of training. Its start is timed, and gives `steps`. Unless the config extends a "
        "shipped one, it also chooses the model and its settings.",
        on_resume="free",
    )
    most_steps: Count | None = setting(
        None, "The most steps that `minutes` may give. The run ends early if it has time for more.", on_resume="free"
    )
    steps_a_minute: PositiveFloat | None = setting(
        None,
        "The pace that a run with `minutes` has timed. Each run records its own, so do not set it.",
        on_resume="free",
    )
    fitted_minutes: PositiveFloat | None = setting(
        None,
        "The `minutes` that the model and its settings were chosen for. The run records it, so do not set it.",
        on_resume="free",
    )
    batch_tokens: TokenCount = setting(
        25_000, "The most source tokens, and target tokens, in an update, over all ranks.", on_resume="phase"
    )
    micro_batch_tokens: TokenCount = setting(
        8192, "The most tokens in one forward pass. This changes only speed and memory.", on_resume="free"
    )
    loss: LossChoice = setting(
        LossChoice(),
        "The training loss: `cross_entropy`, `span` for question answering, `r_drop`, `distillation`, `dpo`, `cpo`, "
        "`grpo` or your own class.",
    )
    label_smoothing: Fraction = setting(
        0.1,
        "The probability that is spread evenly over all outputs. For the two language models the default is 0.",
        on_resume="phase",
    )
    z_loss: NonNegativeFloat = setting(
        0.0, "The weight of `logsumexp(logits)^2` in the loss, which keeps the logits from drifting."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "`auto`, `fp32`, `bf16` or `fp16`. `auto` takes the device's fastest.", on_resume="free"
    )
    fp8: bool = setting(False, "Multiply the layers' matrices in 8 bits. This has not run on a GPU.", on_resume="free")
    compile: bool = setting(True, "On a GPU, compile the layers.", on_resume="free")
    graphs: bool = setting(
        True,
        "On a GPU, replay the passes and validation's decoding from CUDA graphs, where they apply.",
        on_resume="free",
    )
    routes: RoutesConfig = setting(
        RoutesConfig(),
        "On a GPU, the route to take for `attention`, `expert_products` or `loss_products`, in place of the fastest.",
        on_resume="free",
    )
    log_every: Count = setting(50, "The steps between logs.", on_resume="free")
    trackers: OneOrMore[TrackerConfig] = setting(
        (TrackerConfig(name="tensorboard"),), "The trackers that get the metrics.", on_resume="free", is_secret=True
    )
    callbacks: OneOrMore[CallbackChoice] = setting(
        (), "A list of your own callback classes.", on_resume="free", is_secret=True
    )
    layer_norms_every: CountOrZero = setting(
        500, "Steps between logs of each layer's gradient and update norms. 0 is never.", on_resume="free"
    )
    samples: CountOrZero = setting(
        5,
        "The number of sample outputs shown at each validation. 0 also turns off the attention maps.",
        on_resume="free",
    )
    profile: tuple[Count, Count] | None = setting(
        None, "`[first, last]`: the steps to write a profiler trace of.", on_resume="free"
    )
    validate_every: CountOrZero = setting(
        1000, "The steps between validations. The last step has one too, unless this is 0.", on_resume="free"
    )
    valid_beam: Annotated[int, Field(ge=0, le=limits.MOST_BEAM)] = setting(
        1,
        "The beam size in validation. With 0, validation computes only the loss, which then takes the place of "
        "`best_by`.",
        on_resume="free",
    )
    best_by: str = setting(
        "bleu",
        "What chooses the best checkpoint and stops training early: `loss`, or any of the task's scores. By default "
        "it is the task's chief score, and `loss` for the two language models.",
        on_resume="free",
    )
    patience: Count | None = setting(None, "Stop after this many validations with no new best.", on_resume="free")
    checkpoint_every: CountOrZero = setting(
        1000, "The steps between checkpoints. With 0, none is saved by the count of steps.", on_resume="free"
    )
    checkpoint_minutes: PositiveFloat | None = setting(
        None, "Also save when this long has passed since the last scheduled save.", on_resume="free"
    )
    snapshot_every: CountOrZero | Literal["auto"] = setting(
        "auto",
        "In a submitted job, the steps between snapshots on the nodes. `auto` spends 1% of the time, and 0 is never.",
        on_resume="free",
    )
    check_hardware: bool | Literal["auto"] = setting(
        "auto",
        "Check the weights for flipped bits at each step, and compute an outlier again. `auto` does, except on GPUs "
        "for a model of under 300M parameters.",
        on_resume="free",
    )
    checkpoint_copy_gib: NonNegativeFloat = setting(
        8, "The most that a rank copies to host memory, to save in the background.", on_resume="free"
    )
    keep_checkpoints: Count = setting(
        5,
        "The number of recent checkpoints to keep. If `average.last` is larger, that many are kept.",
        on_resume="free",
    )
    keep_optimizer_every: Count | None = setting(
        None,
        "Checkpoints at multiples of this many steps are kept whole, so that a run can branch from them.",
        on_resume="free",
    )
    sparsity: SparsityConfig | None = setting(
        None, "Gradual magnitude pruning, with its `share`, `start`, `end` and `every`."
    )
    max_skipped_steps: Count = setting(
        25, "After this many skipped steps in a row, roll back or else stop.", on_resume="free"
    )
    outlier_deviations: PositiveFloat | None = setting(
        None,
        "Skip a step whose loss or gradient norm is this many standard deviations above the recent mean.",
        on_resume="free",
    )
    rollbacks: CountOrZero = setting(
        0, "How many times a run that diverges may go back to an earlier checkpoint's weights.", on_resume="free"
    )
    init_from: AbsolutePath | None = setting(None, "A model folder, checkpoint or run to fine-tune.")
    freeze: OneOrMore[str] = setting((), "The parts of that model that stay as they are.")
    lora: LoraConfig | None = setting(
        None, "Train adapters in place of the weights, with a `rank`, and optionally `alpha`, `targets` and `also`."
    )
    always_learn: tuple[str, ...] | None = setting(
        None,
        "The parts that learn whatever `freeze` and `lora` say. By default they are those that `init_from` lacks.",
        formerly=(),
    )

    @property
    def ranks_by(self) -> str:
        """The score that ranks the checkpoints. Without decoding, validation has only the loss."""
        return self.best_by if self.valid_beam else "loss"

    @property
    def averages_from(self) -> int:
        """The first step whose checkpoint may be averaged. Before pruning ends, checkpoints have different zeros."""
        return self.sparsity.end if self.sparsity else 0

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key in ("freeze", "lora"):
            if getattr(self, key) and not self.init_from:
                raise ValueError(f"train.{key} keeps weights as they start, so it needs train.init_from")
        if self.fp8 and self.precision == "fp16":
            raise ValueError("train.fp8 works beside bf16, and not beside train.precision=fp16")
        if self.rollbacks and not self.checkpoint_every:
            raise ValueError("train.rollbacks goes back to a checkpoint of train.checkpoint_every, so that cannot be 0")
        every = self.keep_optimizer_every
        if every and (not self.checkpoint_every or every % self.checkpoint_every):
            raise ValueError(f"train.keep_optimizer_every={every} must be a multiple of train.checkpoint_every")
        if self.profile and self.profile[0] > self.profile[1]:
            raise ValueError(f"train.profile={list(self.profile)} must be a first step and a last one")
        return self
