"""A run's whole way to update: its optimizer, each parameter's rate and decay, and any moving average."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.config.model import ModelConfig
from manyheads.config.optimizer import OptimizerConfig
from manyheads.config.train import Precision, TrainConfig
from manyheads.optim.base import Optimizer, ParameterKind
from manyheads.optim.width import rate_scale
from manyheads.parallel.lora import is_factor
from manyheads.parallel.names import HEADS, is_among
from manyheads.parallel.parameters import Placement

AVERAGE = "average"


class Treatment(NamedTuple):
    """Parameters with the same one may share a flat tensor."""

    lr_scale: float
    weight_decay: float
    is_whole: bool


class UpdateRule:
    """Says how each parameter is updated, and applies the update to shards of them."""

    def __init__(
        self, config: OptimizerConfig, model: ModelConfig, train: TrainConfig, precision: Precision = "fp32"
    ) -> None:
        self._config = config
        self._model = model
        self._train = train
        self._ema_decay = config.ema_decay
        self.optimizer: Optimizer = config.build(config)
        self.optimizer.dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    @property
    def clip_norm(self) -> float | None:
        return self._config.clip_norm

    def treatment(self, name: str, placement: Placement) -> Treatment:
        """Weight decay is for matrices, unless a group says otherwise. Of groups that overlap, the later one holds."""
        config, kind = self._config, _kind(name, placement)
        scale, decay = 1.0, config.weight_decay if placement.is_matrix else 0.0
        for group in (group for group in config.groups if is_among(name, group.parts)):
            scale = scale if group.lr_scale is None else group.lr_scale
            decay = decay if group.weight_decay is None else group.weight_decay
        by_width = rate_scale(config, self._model, name, kind)  # a step decays the weights as much at any width
        return Treatment(scale * by_width, decay / by_width, kind in self.optimizer.whole)

    def is_frozen(self, name: str, placement: Placement) -> bool:
        return is_frozen(self._train, name, placement)

    def state(self, treatment: Treatment) -> tuple[str, ...]:
        """The names of what is kept for each weight, and so is sharded as the weights are."""
        own = () if treatment.is_whole else self.optimizer.state
        return (*own, AVERAGE) if self._ema_decay else own

    def state_size(self, name: str, placement: Placement) -> int:
        """The count of all the values that are kept for a parameter."""
        if self.is_frozen(name, placement):
            return 0
        treatment, (count, *shape) = self.treatment(name, placement), placement.matrices
        shapes = self.optimizer.matrix_state(*shape).values() if treatment.is_whole else ()
        return len(self.state(treatment)) * math.prod(placement.shape) + count * sum(map(math.prod, shapes))

    def step(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Tensor]],
        lr: float,
        treatment: Treatment,
        count: int,
    ) -> None:
        """Update shards that have one treatment. If their matrices are taken whole, the gradients are directions."""
        lr, decay = lr * treatment.lr_scale, treatment.weight_decay
        if treatment.is_whole:
            torch._foreach_mul_(weights, 1 - lr * decay)
            torch._foreach_sub_(weights, gradients, alpha=lr)
        else:
            self.optimizer.step_all(weights, gradients, states, lr, decay, count)
        if ema := self._ema_decay:  # corrected as Adam's moments are, so that the initial weights have no part in it
            torch._foreach_lerp_([state[AVERAGE] for state in states], weights, (1 - ema) / (1 - ema**count))


def is_frozen(train: TrainConfig, name: str, placement: Placement) -> bool:
    """Beside LoRA's factors a task's head learns, since it may be new."""
    if placement.is_frozen:
        return True
    if is_among(name, train.always_learn or ()):
        return False
    if is_among(name, train.freeze):
        return True
    return train.lora is not None and not (is_factor(name) or is_among(name, (*HEADS, *train.lora.also)))


def trained_share(train: TrainConfig, placements: dict[str, Placement]) -> float:
    sizes = {name: math.prod(each.shape) for name, each in placements.items()}
    return 1 - sum(sizes[name] for name, each in placements.items() if is_frozen(train, name, each)) / sum(
        sizes.values()
    )


def _kind(name: str, placement: Placement) -> ParameterKind:
    if not placement.is_matrix:
        return "vector"
    return "hidden" if name.startswith(("encoder.", "decoder.")) else "embedding"
