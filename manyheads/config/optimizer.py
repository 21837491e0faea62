"""The `optimizer` section of a config. The defaults are the paper's."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from manyheads.config import seams
from manyheads.config.choice import SeamChoice
from manyheads.config.policy import setting
from manyheads.config.section import (
    CountOrZero,
    Fraction,
    OneOrMore,
    Section,
    Width,
)


class ParameterGroup(Section):
    """Parts of the model that have a rate or a weight decay of their own."""

    parts: Annotated[OneOrMore[str], Field(min_length=1)] = setting(..., "The parts of the model that this group has.")
    lr_scale: PositiveFloat | None = setting(None, "The factor on their learning rate.")
    weight_decay: NonNegativeFloat | None = setting(None, "Their weight decay, in place of the optimizer's.")


class OptimizerConfig(SeamChoice):
    """The optimizer and its schedule. Any other keys are the chosen optimizer's own settings."""

    seam = seams.OPTIMIZERS
    name: str = setting("adamw", "The optimizer: `adamw`, `muon`, `schedule_free`, `adafactor` or your own class.")
    lr: PositiveFloat | None = setting(
        None,
        "The peak learning rate. The default, `(d_model * warmup_steps)^-0.5`, gives the paper's formula.",
        on_resume="phase",
    )
    warmup_steps: CountOrZero = setting(
        4000,
        "The rate rises linearly over this many steps. A warm-up that is longer than the run gets a warning.",
        on_resume="phase",
    )
    schedule: Literal["inverse_sqrt", "linear", "cosine", "constant"] = setting(
        "inverse_sqrt",
        "How the rate then decays: `constant`, `inverse_sqrt`, `linear` or `cosine`. The last two reach zero at "
        "`train.steps`, so a change to that changes their slope.",
        on_resume="phase",
    )
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "The last part of the run in which `linear` and `cosine` decay; before it the rate holds.",
        on_resume="phase",
    )
    betas: tuple[Fraction, Fraction] = setting((0.9, 0.98), "Adam's two decay rates.")
    eps: PositiveFloat = setting(1e-9, "Adam's epsilon.")
    weight_decay: NonNegativeFloat = setting(0.0, "Decoupled weight decay, which applies to matrices only.")
    clip_norm: NonNegativeFloat | None = setting(None, "Gradients are scaled down if their global norm is above this.")
    groups: OneOrMore[ParameterGroup] = setting(
        (), "A list of parts of the model, each with its `parts` and an `lr_scale` or a `weight_decay`."
    )
    ema_decay: Fraction = setting(0.0, "Above 0, the model is a moving average of the weights, with this decay.")
    base_width: Width | None = setting(
        None,
        "The `d_model` at which `lr` was tuned, for maximal-update scaling. It also takes the place of `d_model` in "
        "the default `lr`.",
    )

    @property
    def decays_to_the_end(self) -> bool:
        """Whether the rate reaches zero at the run's last step, and so depends on the run's length."""
        return self.schedule in ("linear", "cosine")
