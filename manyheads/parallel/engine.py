"""One rank's part of a model under DeepSpeed: ZeRO, mixed precision and the pipeline schedule."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.backends.generic import DTYPES
from manyheads.config.model import ModelConfig
from manyheads.config.parallel import ParallelConfig
from manyheads.config.train import Precision
from manyheads.parallel.buckets import Reducer
from manyheads.parallel.contracts import Updater
from manyheads.parallel.deepspeed.engines import start_engine
from manyheads.parallel.deepspeed.settings import bucket_size, deepspeed_settings, zero_stage
from manyheads.parallel.deepspeed.state import OptimizerState, ShardedOptimizer
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.parameters import ZEROS, Placement, Read, fill, marked, new_parameter, placement_of
from manyheads.parallel.stopwatch import Stopwatch
from manyheads.parallel.watchdog import beat

RunPass = Callable[
    [Any, Tensor | None, int], Tensor
]  # a stage's forward pass: the micro-batch, `carried` and `virtual_stage`


class StepResult(NamedTuple):
    loss: Tensor  # this rank's share: over all ranks, the shares add up to the step's loss
    grad_norm: float  # before clipping
    applied: bool  # the same on every rank
    is_finite: bool = True  # on all ranks, the gradient. If it is and the step was not applied, it was refused


@dataclass(frozen=True)
class Fragment:
    """The range of a parameter whose fp32 state this rank holds."""

    name: str
    placement: Placement
    start: int  # in the whole parameter, flattened
    weights: Tensor
    state: dict[str, Tensor]  # the optimizer's
    is_copy: bool  # another rank holds the same values, and saves them


class _Stage(nn.Module):
    """Feeds the model its micro-batches. DeepSpeed runs a stage's forward passes in order, so a queue serves."""

    def __init__(self, model: Any, grid: Grid, dtype: torch.dtype, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.model, self.stopwatch, self.blocks = model, stopwatch, model.blocks
        self.is_first, self.virtual_stages = grid.pipeline.rank == 0, len(model.stages)
        self._device, self._dtype = grid.device, dtype
        self.queue: deque[Any] = deque()
        self.run_pass: RunPass = self.run_model
        self.loss_factor = 1.0
        self.losses: list[Tensor] = []
        if all(placement_of(parameter).is_frozen for parameter in model.parameters()):
            self.idle = new_parameter((1,), ZEROS)  # DeepSpeed needs something to optimize

    def _apply(self, *_: Any, **__: Any) -> "_Stage":
        """DeepSpeed would move and cast it. It is made where it belongs, and a fake tensor cannot be moved."""
        return self

    def incoming(self) -> Tensor:
        """Room for what the stage before hands on for the next micro-batch."""
        return self.room(self.queue[0], 0)

    def room(self, micro_batch: Any, virtual_stage: int, for_gradient: bool = False) -> Tensor:
        taken, given = self.model.carried_shapes(micro_batch, virtual_stage)
        return torch.empty(given if for_gradient else taken, dtype=self._dtype, device=self._device)

    def forward(self, carried: Tensor) -> Tensor:
        return self.run(self.queue.popleft(), None if self.is_first else carried, 0)

    def run_model(self, micro_batch: Any, carried: Tensor | None, virtual_stage: int) -> Tensor:
        return self.model(micro_batch, carried, virtual_stage=virtual_stage)

    def run(self, micro_batch: Any, carried: Tensor | None, virtual_stage: int) -> Tensor:
        beat()
        with self.stopwatch("forward"):
            output = self.run_pass(micro_batch, carried, virtual_stage)
        if not output.requires_grad:  # all before here is frozen, but the schedule has a backward pass
            output.requires_grad_()
        if output.ndim:
            return output
        self.losses.append(output.detach())
        return output * self.loss_factor


class Engine:
    """Trains a model that is still on the meta device, called as `model(micro_batch, carried, virtual_stage=...)` for
    each of this rank's `stages`.

    The model returns its share of the loss on the last stage, and on the others one float tensor, which is `carried` to
    the next: see its `carried_shapes`. Its `blocks()` are the modules that ZeRO 3 gathers whole. `rule` is an
    `UpdateRule`. `tied` names each parameter that several layers use, with the stages that do. Weights start
    as zeros: call `fill_frozen`, fill `fragments()`, then call `state.update_working_copies()`. A frozen weight exists
    only in the working type.
    """

    def __init__(
        self,
        model: nn.Module,
        tied: dict[str, list[int]],
        rule: Updater,
        parallel: ParallelConfig,
        shape: ModelConfig,
        precision: Precision,
        grid: Grid,
    ) -> None:
        self.model = model
        self._grid = grid
        self._zero = zero_stage(parallel.zero, grid.gradients.size)
        self._bucket_size = bucket_size(shape, parallel.tensor)
        dtype = DTYPES[precision]
        for name, parameter in model.named_parameters():
            marked(parameter, is_frozen=rule.is_frozen(name, placement_of(parameter)))
        self._tied = {name: [stage % grid.pipeline.size for stage in stages] for name, stages in tied.items()}
        self.stopwatch = Stopwatch(grid.backend)
        self._stage = _Stage(model, grid, dtype, self.stopwatch)
        settings = deepspeed_settings(parallel, shape, rule.clip_norm, precision, grid.gradients.size)
        self._engine = start_engine(self._stage, partial(self._optimizer, rule), settings, dtype, grid)
        self.state = OptimizerState(self._engine.optimizer, self.learning, grid)
        self._engine.optimizer.overlap_gathers(model, self._stage.blocks())
        self._engine.optimizer.step = self.stopwatch("optimizer")(self._engine.optimizer.step)

    @property
    def reducer(self) -> Reducer:
        """It takes the gradients from the backward pass, under ZeRO 1 and 2."""
        return self._engine.optimizer.reducer

    @property
    def learning(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def _optimizer(self, rule: Updater, stage: Any) -> ShardedOptimizer:
        """Each parameter group is a bucket, and they come in the order that the backward pass fills them.

        A tied matrix has a bucket to itself, so that every stage partitions it alike.
        """
        tied, grid, tensor = self._tied_groups(), self._grid, self._grid.tensor
        groups: list[dict[str, Any]] = []
        filling: dict[tuple, dict[str, Any]] = {}
        for name, parameter in reversed((self.learning or {"idle": stage.idle}).items()):
            treatment = rule.treatment(name, placement := placement_of(parameter))
            if placement.fixed_rows:
                parameter.register_hook(partial(_without_rows, placement.fixed_rows))
            if placement.is_ordinary and tensor.size > 1:  # as `with_one_gradient` does for its input
                parameter.register_hook(lambda gradient: tensor.sum_((gradient / tensor.size).contiguous()))
            uses = self._tied[name].count(grid.pipeline.rank) if name in self._tied else 1
            kind = (treatment, placement.is_split, placement.is_expert, name if name in tied or uses > 1 else None)
            group = filling.get(kind)
            if not group or sum(member.numel() for member in (*group["params"], parameter)) > self._bucket_size:
                group = filling[kind] = {"params": [], "treatment": treatment}
                group.update(is_copy=self._is_copy(name, parameter), tied=tied.get(name, ALONE), uses=uses)
                group["shards"] = grid.shards_of(placement.is_expert)
            groups = [other for other in groups if other is not group] + [group]
            group["params"].append(parameter)
        if self._zero == 3:
            # It lays all shards end to end, and experts that need no gather are used where they lie: keep them aligned.
            groups.sort(key=lambda group: not placement_of(group["params"][0]).is_expert)
        return ShardedOptimizer(groups, rule)

    def _tied_groups(self) -> dict[str, Group]:
        """For each parameter that several ranks of the pipeline have, the ranks that hold the same shard of it."""
        grid = self._grid
        table = np.array(grid.mesh.partition(["pipeline"])).T  # [stage, the ranks of that stage]
        groups = {
            name: Group.among(table[holders].T.tolist(), grid.backend)
            for name, users in self._tied.items()
            if len(holders := sorted(set(users))) > 1
        }
        return {name: group for name, group in groups.items() if group.size > 1}

    def _is_copy(self, name: str, parameter: nn.Parameter) -> bool:
        """Whether an earlier stage, replica or tensor rank holds the same values."""
        grid = self._grid
        is_tied_copy = name in self._tied and grid.pipeline.rank != self._tied[name][0]
        return is_tied_copy or grid.replicas.rank > 0 or (grid.tensor.rank > 0 and not placement_of(parameter).is_split)

    @property
    def gradient_scale(self) -> float:
        """What a micro-batch's share of the loss is multiplied by before its backward pass."""
        return self.state.loss_scale.get("cur_scale", 1.0)

    def step(
        self,
        micro_batches: Sequence[Any],
        learning_rate: float,
        accepts: Callable[[Tensor, float], bool],
        run_pass: RunPass | None = None,
    ) -> StepResult:
        """`accepts` is asked, with this rank's share of the loss and the gradient's norm, if that is finite.

        `run_pass` is called in place of the model. The new weights may still be on their way when this returns: the
        model's forward pass waits for them, and any other reader must first call `state.finish_gathers()`.
        """

        def loss() -> Tensor:
            return sum(stage.losses, nothing) / grid.tensor.size

        def norm() -> float:
            return float(engine.optimizer._global_grad_norm)

        engine, stage, grid, optimizer = self._engine, self._stage, self._grid, self.state.optimizer
        optimizer.may_update = cache(lambda: accepts(loss(), norm()))
        engine.set_train_batch_size(len(micro_batches) * grid.gradients.size)
        for group in engine.optimizer.param_groups:
            group["lr"] = learning_rate
        engine.optimizer.start_step(len(micro_batches))
        stage.queue, stage.losses = deque(micro_batches), []
        stage.run_pass = run_pass or stage.run_model
        # DeepSpeed takes the mean over micro-batches. Over data ranks our optimizers sum: to undo a mean here would
        # make fp16 gradients overflow sooner on more ranks.
        stage.loss_factor = len(micro_batches)
        nothing = torch.zeros((), device=grid.device)
        if grid.pipeline.size > 1:
            engine.train_batch(repeat((nothing, nothing)))
        else:
            while stage.queue:
                engine.set_gradient_accumulation_boundary(len(stage.queue) == 1)
                engine.backward(engine(nothing))
                engine.step()
        if applied := (is_finite := engine.was_step_applied()) and optimizer.may_update():
            optimizer.updates += 1
        return StepResult(loss(), norm() if is_finite else torch.inf, applied, is_finite)

    def matrix_states(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Of the matrices that this rank updates whole: each state's name and values, and whether it is a copy."""
        for matrix in self.state.optimizer.matrices.owned():
            name = matrix.parameter.name
            is_copy = self._is_copy(name, self.model.get_parameter(name))
            yield from ((f"{matrix.name}.{key}", values, is_copy) for key, values in matrix.state.items())

    def fill_frozen(self, source: Callable[[str], Read]) -> None:
        """Every rank must call this."""
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                with self.state.filling(parameter) as (offset, values):
                    start, values = placement_of(parameter).clip(values, offset)
                    fill(values, start, source(name))

    def fragments(self) -> Iterator[Fragment]:
        for name, parameter in self.learning.items():
            if (share := self.state.share_of(parameter)) is None:
                continue
            placement, (offset, weights, state) = placement_of(parameter), share
            start, weights = placement.clip(weights, offset)
            if len(weights):
                state = {key: values[: len(weights)] for key, values in state.items()}
                yield Fragment(name, placement, start, weights, state, self._is_copy(name, parameter))


def _without_rows(count: int, gradient: Tensor) -> None:
    gradient[:count] = 0
