"""The fp32 weights and Adam's state that this rank holds, under any stage of ZeRO."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.parallel.deepspeed.zero import BucketedZero
from manyheads.parallel.deepspeed.zero3 import Zero3

MOMENTS = ("exp_avg", "exp_avg_sq")
_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter")


class OptimizerState:
    """`zero.locate` gives the offset of this rank's share in a parameter, the flat partition with it, and where."""

    def __init__(self, zero: BucketedZero | Zero3) -> None:
        self._zero, self._adam = zero, zero.optimizer
        self.outside_training = zero.outside_training
        for partition in zero.partitions:  # Adam would make these in its first step: too late to load into
            moments = {name: torch.zeros_like(partition) for name in MOMENTS}
            self._adam.state[partition] = {"step": torch.zeros((), device=partition.device), **moments}
        self._first_loss_scale = self.loss_scale

    def share_of(self, parameter: Any) -> tuple[int, list[Tensor]] | None:
        """This rank's offset in the flattened parameter, and views of the weights and both moments from there."""
        if (place := self._zero.locate(parameter)) is None:
            return None
        offset, partition, span = place
        return offset, [
            flat[span] for flat in (partition.data, *(self._adam.state[partition][name] for name in MOMENTS))
        ]

    @contextmanager
    def gradient_norms(self, parameters: dict[str, nn.Parameter]) -> Iterator[dict[str, Tensor]]:
        """Of this rank's share of each parameter, as Adam gets them in a step within the block: clipped."""
        places: Any = {name: place for name, parameter in parameters.items() if (place := self._zero.locate(parameter))}
        norms: dict[str, Tensor] = {}

        def measure(adam: Any, *_: Any) -> None:
            stepping = {partition for group in adam.param_groups for partition in group["params"]}
            norms.update({name: flat.grad[span].norm() for name, (_, flat, span) in places.items() if flat in stepping})

        with self._adam.register_step_pre_hook(measure):
            yield norms

    def update_working_copies(self) -> None:
        """After the fp32 weights were written to. A collective."""
        self._zero.update_working_copies()

    @property
    def adam_steps(self) -> int:
        return int(self._adam.state[self._zero.partitions[0]]["step"])

    @property
    def loss_scale(self) -> dict[str, float]:
        """Empty unless the precision is fp16."""
        scaler = self._zero.loss_scaler
        return {name: getattr(scaler, name) for name in _LOSS_SCALE_FIELDS} if scaler.dynamic else {}

    def restart(self, adam_steps: int, loss_scale: dict[str, float]) -> None:
        """Set the counters, as saved. With no saved loss scale, that starts afresh."""
        for partition in self._zero.partitions:
            self._adam.state[partition]["step"].fill_(adam_steps)
        if self._first_loss_scale:  # the loop, and not DeepSpeed, decides when overflows are too many
            self._zero.loss_scaler.__dict__.update(loss_scale or self._first_loss_scale, raise_error_at_min_scale=False)
