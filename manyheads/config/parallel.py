"""The `parallel` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from manyheads.config import limits
from manyheads.config.policy import setting
from manyheads.config.section import (
    Count,
    ExpertCount,
    Section,
)
from manyheads.errors import TIMEOUT_SECONDS

_Parts = Annotated[int, Field(gt=0, le=limits.MOST_RANKS_A_NODE)]


class ParallelConfig(Section):
    """How a run is divided between ranks. It changes only speed and memory."""

    auto: bool = setting(
        False, "Take the planner's first choice for the keys that you have not set. `parallel: auto` is short for it."
    )
    tensor: _Parts = setting(1, "The number of ranks that split each layer.")
    pipeline: _Parts = setting(1, "The number of ranks between which the layers are divided.")
    data: Annotated[int, Field(gt=0, le=limits.MOST_RANKS)] | Literal["auto"] = setting(
        "auto", "The number of copies of the model. `auto` uses all the devices that are left."
    )
    context: _Parts = setting(1, "The number of ranks between which the tokens of each example are divided.")
    expert: Annotated[ExpertCount, Field(gt=0)] = setting(
        1, "The number of data and context ranks between which each layer's experts are divided."
    )
    sequence: bool = setting(False, "Divide the tokens between the tensor ranks, in the norms, dropout and residuals.")
    virtual_stages: _Parts = setting(1, "The number of stages on each rank of an interleaved pipeline.")
    zero_bubble: bool = setting(False, "Put off the weights' gradients, to fill the time in which a pipeline is idle.")
    zero: Annotated[int, Field(ge=1, le=3)] = setting(1, "The ZeRO stage: 1, 2 or 3.")
    shard_group: Annotated[int, Field(ge=2, le=limits.MOST_RANKS)] | None = setting(
        None,
        "The number of data ranks between which ZeRO 3 divides the model, by default all. The groups are replicas "
        "of one another.",
    )
    offload: bool = setting(False, "Keep the optimizer on the host.")
    activation_checkpointing: bool = setting(False, "Recompute each layer in the backward pass.")
    activation_gib: PositiveFloat | None = setting(
        None, "Recompute only as many layers as keep a rank's activations within this many GiB."
    )
    activation_offload: bool = setting(
        False,
        "Keep activations on the host: those of the layers that `activation_gib` would recompute, or else of all. With "
        "`activation_checkpointing`, those are only the layers' inputs.",
    )
    cuts: list[Count] | None = setting(
        None, "The stage boundaries, each as the number of layers before it. By default the stages are balanced."
    )
    timeout_seconds: Annotated[float, Field(gt=0, le=limits.MOST_SECONDS)] = setting(
        TIMEOUT_SECONDS, "With no progress for this long, all ranks end. A metric may take 30 times as long."
    )

    @property
    def refinements(self) -> dict[str, Any]:
        """The keys that divide a layout's ranks or work further, where they are set."""
        keys = {"context", "expert", "sequence", "virtual_stages", "zero_bubble", "shard_group", "activation_offload"}
        return self.model_dump(include=keys, exclude_defaults=True)

    @property
    def ranks_an_example(self) -> int:
        """The number of ranks that work on one example. A job has `data` times as many."""
        return self.tensor * self.pipeline * self.context

    @property
    def summary(self) -> str:
        """The ZeRO stage and the refinements, for a log line."""
        return ", ".join([f"ZeRO {self.zero}", *(f"{key}={str(on).lower()}" for key, on in self.refinements.items())])

    @property
    def stages(self) -> int:
        """The number of stages over all the ranks of a pipeline."""
        return self.pipeline * self.virtual_stages

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.activation_gib and self.activation_checkpointing:
            raise ValueError(
                "parallel.activation_checkpointing recomputes every layer, and parallel.activation_gib only as many "
                "as it must: set one of them"
            )
        return self
