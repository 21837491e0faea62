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
START = "start"  # the weights that the run began with, from which a loss that samples measures its divergence


class Treatment(NamedTuple):
    """How a parameter is updated. Parameters with the same treatment may share a flat tensor."""

    lr_scale: float
    weight_decay: float
    is_whole: bool  # the optimizer takes its matrices whole, and not as shards


class UpdateRule:
    """The rule that says how each parameter is updated, and applies the update to shards of them."""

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
        """The global norm to which larger gradients are scaled down, if there is one."""
        return self._config.clip_norm

    def treatment(self, name: str, placement: Placement) -> Treatment:
        """Return this parameter's scale of the rate, its weight decay, and whether it is updated whole.

        Weight decay is for matrices, unless a group says otherwise. Of groups that overlap, the later one holds.
        """
        config = self._config
        kind = _kind(name, placement)
        scale = 1.0
        decay = config.weight_decay if placement.is_matrix else 0.0
        for group in config.groups:
            if not is_among(name, group.parts):
                continue
            if group.lr_scale is not None:
                scale = group.lr_scale
            if group.weight_decay is not None:
                decay = group.weight_decay
        by_width = rate_scale(config, self._model, name, kind)  # a step decays the weights as much at any width
        return Treatment(scale * by_width, decay / by_width, kind in self.optimizer.whole)

    def is_frozen(self, name: str, placement: Placement) -> bool:
        """Return whether this parameter stays as it starts."""
        return is_frozen(self._train, name, placement)

    def state(self, treatment: Treatment) -> tuple[str, ...]:
        """Return the names of what is kept for each weight, and so is sharded as the weights are."""
        names = () if treatment.is_whole else self.optimizer.state
        if self._train.loss.learns_from == "samples":
            names = (*names, START)
        return (*names, AVERAGE) if self._ema_decay else names

    def state_size(self, name: str, placement: Placement) -> int:
        """Return the count of all the values of optimizer state that are kept for a parameter."""
        if self.is_frozen(name, placement):
            return 0
        treatment = self.treatment(name, placement)
        size = len(self.state(treatment)) * math.prod(placement.shape)
        if treatment.is_whole:
            matrices, rows, columns = placement.matrices
            shapes = self.optimizer.matrix_state(rows, columns).values()
            size += matrices * sum(math.prod(shape) for shape in shapes)
        return size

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
        lr = lr * treatment.lr_scale
        decay = treatment.weight_decay
        if treatment.is_whole:
            torch._foreach_mul_(weights, 1 - lr * decay)
            torch._foreach_sub_(weights, gradients, alpha=lr)
        else:
            self.optimizer.step_all(weights, gradients, states, lr, decay, count)
        if ema := self._ema_decay:  # corrected as Adam's moments are, so that the initial weights have no part in it
            torch._foreach_lerp_([state[AVERAGE] for state in states], weights, (1 - ema) / (1 - ema**count))


def is_frozen(train: TrainConfig, name: str, placement: Placement) -> bool:
    """Return whether this parameter stays as it starts, by its own mark, by `train.freeze` or under LoRA.

    Beside LoRA's factors a task's head learns, since it may be new.
    """
    if placement.is_frozen:
        return True
    if is_among(name, train.always_learn or ()):
        return False
    if is_among(name, train.freeze):
        return True
    if train.lora is None:
        return False
    learns = is_factor(name) or is_among(name, (*HEADS, *train.lora.also))
    return not learns


def trained_share(train: TrainConfig, placements: dict[str, Placement]) -> float:
    """Return the share of the model's weights that are not frozen, from 0 to 1."""
    sizes = {name: math.prod(placement.shape) for name, placement in placements.items()}
    frozen = sum(sizes[name] for name, placement in placements.items() if is_frozen(train, name, placement))
    return 1 - frozen / sum(sizes.values())


def _kind(name: str, placement: Placement) -> ParameterKind:
    """Return whether a parameter is a matrix in a layer (`hidden`), another matrix (`embedding`), or a `vector`."""
    if not placement.is_matrix:
        return "vector"
    return "hidden" if name.startswith(("encoder.", "decoder.")) else "embedding"
