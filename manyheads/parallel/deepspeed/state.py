"""The optimizer as DeepSpeed drives it, and the fp32 weights and state that this rank holds under any ZeRO stage."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from manyheads.parallel.contracts import Updater
from manyheads.parallel.deepspeed.zero import BucketedZero
from manyheads.parallel.deepspeed.zero3 import Zero3
from manyheads.parallel.grid import Grid
from manyheads.parallel.matrices import Sharded, WholeMatrices
from manyheads.parallel.parameters import placement_of

_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter")


class ShardedOptimizer(torch.optim.Optimizer):
    """The torch optimizer that applies an `UpdateRule` to the flat partitions that DeepSpeed makes of its groups."""

    matrices: WholeMatrices

    def __init__(self, groups: list[dict[str, Any]], rule: Updater) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.rule = rule
        self.updates = 0
        self.partitions: dict[Tensor, dict[str, Any]] = {}  # with each one's group
        self.may_update: Callable[[], bool] = lambda: True  # asked once the gradient's norm is known
        self.watched: dict[Tensor, dict[str, slice]] = {}  # by partition, the parameters to take `norms` of
        self.norms: dict[str, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every partition from its gradient, unless `may_update` refuses."""
        if not self.may_update():
            return
        gradient_norms = {
            name: cast(Tensor, partition.grad)[span].norm()
            for partition, spans in self.watched.items()
            for name, span in spans.items()
        }
        count = self.updates + 1
        self.matrices.turn_gradients_into_directions(count)
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        for partition, group in self.partitions.items():
            alike[group["treatment"]].append(partition)
        for treatment, partitions in alike.items():
            if self.watched:  # watching a partition takes a copy of it, so those go one at a time
                for partition in partitions:
                    self._update([partition], treatment, count, gradient_norms)
            else:
                self._update(partitions, treatment, count, gradient_norms)

    def _update(self, partitions: list[Tensor], treatment: Any, count: int, gradient_norms: dict[str, Tensor]) -> None:
        """Update partitions that have one treatment, and record the `norms` of their watched parameters."""
        lr = self.partitions[partitions[0]]["lr"]
        kept = 1 - lr * treatment.lr_scale * treatment.weight_decay
        decayed = {partition: partition * kept for partition in partitions if partition in self.watched}
        weights = [partition.data for partition in partitions]
        gradients = [cast(Tensor, partition.grad) for partition in partitions]
        self.rule.step(weights, gradients, [self.state[partition] for partition in partitions], lr, treatment, count)
        for partition, before in decayed.items():
            for name, span in self.watched[partition].items():
                self.norms[name] = gradient_norms[name], (partition[span] - before[span]).norm()


class OptimizerState:
    """Access to the fp32 weights, the optimizer's state and the loss scale that this rank holds, under any stage."""

    def __init__(self, zero: BucketedZero | Zero3, parameters: dict[str, nn.Parameter], grid: Grid) -> None:
        self._zero = zero
        self.optimizer = zero.optimizer
        self.outside_training = zero.outside_training
        self.finish_gathers = zero.finish_gathers
        self.filling = zero.filling
        self.copies = zero.copies
        optimizer = self.optimizer
        rule = optimizer.rule
        optimizer.partitions = dict(zip(zero.partitions, zero.groups, strict=True))
        for partition, group in optimizer.partitions.items():
            optimizer.state[partition] = {name: torch.zeros_like(partition) for name in rule.state(group["treatment"])}
        whole = []
        for name, parameter in parameters.items():
            placement = placement_of(parameter)
            if rule.treatment(name, placement).is_whole:
                whole.append(Sharded(name, placement, *zero.division_of(parameter)))
        optimizer.matrices = WholeMatrices(whole, rule.optimizer, grid)
        self._first_loss_scale = self.loss_scale

    def unshared(self) -> list[Tensor]:
        """Return the flat tensors that only an update may change, and that this rank gets from no other."""
        states = [values for partition in self._zero.partitions for values in self.optimizer.state[partition].values()]
        return [*self._zero.partitions, *states, *self._zero.unshared_working_copies()]

    @contextmanager
    def own_gradients(self) -> Iterator[list[Tensor]]:
        """Yield a list that a step within the block fills with squared norms of this rank's unreduced gradients."""
        squares: list[Tensor] = []
        self._zero.note_own_gradients(squares)
        yield squares
        self._zero.note_own_gradients(None)

    def update_working_copies(self) -> None:
        """Give the model the fp32 weights as they now are. Every rank must call this."""
        self._zero.begin_gathers()
        self._zero.finish_gathers()

    def exchange_weights_with(self, name: str | None) -> None:
        """Swap the weights with the optimizer's state of this name, if there is any. A second call undoes it."""
        self.finish_gathers()
        states = {partition: state[name] for partition, state in self.optimizer.state.items() if name in state}
        for partition, values in states.items():
            weights = partition.data.clone()
            partition.data.copy_(values)
            values.copy_(weights)
        if states:
            self.update_working_copies()

    def share_of(self, parameter: nn.Parameter) -> tuple[int, Tensor, dict[str, Tensor]] | None:
        """Return this rank's offset in the flattened parameter, and views of the weights and the state from there.

        Under ZeRO 1 and 2, return None if this rank has none of the parameter.
        """
        self.finish_gathers()  # in fp32, they read these very weights
        place = self._zero.locate(parameter)
        if place is None:
            return None
        offset, partition, span = place
        state = {name: flat[span] for name, flat in self.optimizer.state[partition].items()}
        return offset, partition.data[span], state

    @contextmanager
    def norms(self, parameters: dict[str, nn.Parameter]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
        """Yield a dict that a step within the block fills with two norms for each parameter that learns.

        They are of this rank's share: the norm of the clipped gradient, and that of the update without its weight
        decay.
        """
        self.optimizer.watched = defaultdict(dict)
        self.optimizer.norms = {}
        for name, parameter in parameters.items():
            place = self._zero.locate(parameter) if parameter.requires_grad else None
            if place:
                _, partition, span = place
                self.optimizer.watched[partition][name] = span
        yield self.optimizer.norms
        self.optimizer.watched = {}

    @property
    def loss_scale(self) -> dict[str, float]:
        """The state of the dynamic loss scale, as it is saved. It is empty unless the precision is fp16."""
        scaler = self._zero.loss_scaler
        return {name: getattr(scaler, name) for name in _LOSS_SCALE_FIELDS} if scaler.dynamic else {}

    def restart(self, updates: int, loss_scale: dict[str, float]) -> None:
        """Set the count of updates and the loss scale, as saved. With no saved loss scale, that starts afresh."""
        self.optimizer.updates = updates
        if self._first_loss_scale:  # the loop, and not DeepSpeed, decides when overflows are too many
            self._zero.loss_scaler.__dict__.update(loss_scale or self._first_loss_scale, raise_error_at_min_scale=False)
