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

# A stage's forward pass, from the micro-batch, `carried` and `virtual_stage`.
RunPass = Callable[[Any, Tensor | None, int], Tensor]


class StepResult(NamedTuple):
    """The loss and the gradient's norm of one training step, and whether its update was applied."""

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
    """This rank's part of the model as DeepSpeed sees it: a module that feeds the model its micro-batches.

    DeepSpeed runs a stage's forward passes in order, so a queue serves.
    """

    def __init__(self, model: Any, grid: Grid, dtype: torch.dtype, stopwatch: Stopwatch, zero_bubble: bool) -> None:
        super().__init__()
        self.model = model
        self.stopwatch = stopwatch
        self.zero_bubble = zero_bubble
        self.blocks = model.blocks
        self.is_first = grid.pipeline.rank == 0
        self.virtual_stages = len(model.stages)
        self._device = grid.device
        self._dtype = dtype
        self.queue: deque[Any] = deque()
        self.run_pass: RunPass = self.run_model
        self.loss_factor = 1.0
        self.losses: list[Tensor] = []
        if all(placement_of(parameter).is_frozen for parameter in model.parameters()):
            self.idle = new_parameter((1,), ZEROS)  # DeepSpeed needs something to optimize

    def _apply(self, *_: Any, **__: Any) -> "_Stage":
        """Ignore the move and the cast that DeepSpeed asks for.

        The stage is made where it belongs, and a fake tensor cannot be moved.
        """
        return self

    def incoming(self) -> Tensor:
        """Return an empty tensor for what the stage before hands on for the next micro-batch."""
        return self.room(self.queue[0], 0)

    def room(self, micro_batch: Any, virtual_stage: int, for_gradient: bool = False) -> Tensor:
        """Return an empty tensor to receive a virtual stage's input in, or else the gradient of its output."""
        input_shape, output_shape = self.model.carried_shapes(micro_batch, virtual_stage)
        return torch.empty(output_shape if for_gradient else input_shape, dtype=self._dtype, device=self._device)

    def forward(self, carried: Tensor) -> Tensor:
        """Run the next micro-batch in the queue. The first stage ignores `carried`."""
        return self.run(self.queue.popleft(), None if self.is_first else carried, 0)

    def run_model(self, micro_batch: Any, carried: Tensor | None, virtual_stage: int) -> Tensor:
        """Call the model on a micro-batch. This is the default `run_pass`."""
        return self.model(micro_batch, carried, virtual_stage=virtual_stage)

    def run(self, micro_batch: Any, carried: Tensor | None, virtual_stage: int) -> Tensor:
        """Run and time one forward pass, and return what the backward pass starts from.

        That is the activations for the next stage, or on the last the loss times `loss_factor`. The loss itself is
        added to `losses`.
        """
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
    """The trainer of one rank's part of a model, which it takes while that is still on the meta device.

    The model is called as `model(micro_batch, carried, virtual_stage=...)` for each of this rank's `stages`. It returns
    its share of the loss on the last stage, and on the others one float tensor, which is `carried` to the next: see its
    `carried_shapes`. Its `blocks()` are the modules that ZeRO 3 gathers whole, and `parameters_of` those of a stage.
    `rule` is an `UpdateRule`. `tied` names each parameter that several layers use, with the stages that do.

    Weights start as zeros: call `fill_frozen`, fill `fragments()`, then call `state.update_working_copies()`. A frozen
    weight exists only in the working type.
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
        self._stage = _Stage(model, grid, dtype, self.stopwatch, parallel.zero_bubble)
        settings = deepspeed_settings(parallel, shape, rule.clip_norm, precision, grid.gradients.size)
        self._engine = start_engine(self._stage, partial(self._optimizer, rule), settings, dtype, grid)
        self.state = OptimizerState(self._engine.optimizer, self.learning, grid)
        self._engine.optimizer.overlap_gathers(model, self._stage.blocks())
        self._engine.optimizer.step = self.stopwatch("optimizer")(self._engine.optimizer.step)

    @property
    def reducer(self) -> Reducer:
        """The reducer, which takes the gradients from the backward pass under ZeRO 1 and 2."""
        return self._engine.optimizer.reducer

    @property
    def learning(self) -> dict[str, nn.Parameter]:
        """This rank's parameters that are not frozen, by name."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def _optimizer(self, rule: Updater, stage: Any) -> ShardedOptimizer:
        """Build the optimizer, with a parameter group for each bucket, in the order that the backward pass fills them.

        A tied matrix has a bucket to itself, so that every stage partitions it alike. Other weights share one only
        if the same pass makes their gradients.
        """
        tied = self._tied_groups()
        grid = self._grid
        groups: list[dict[str, Any]] = []
        filling: dict[tuple, dict[str, Any]] = {}  # for each kind of parameter, the group that still takes more
        by_stage = [set(stage.model.parameters_of(number)) for number in range(stage.virtual_stages)]
        deferred = {module.weight for module in self.model.modules() if getattr(module, "defers", False)}
        parameters = self.learning or {"idle": stage.idle}
        for name, parameter in reversed(parameters.items()):
            placement = placement_of(parameter)
            treatment = rule.treatment(name, placement)
            _hook_gradient(parameter, grid.tensor)
            users = tuple(number for number, used in enumerate(by_stage) if parameter in used) or (0,)
            is_alone = name in tied or len(users) > 1
            is_deferred = parameter in deferred
            kind = (treatment, placement.is_split, placement.is_expert, users, is_deferred, name if is_alone else None)
            group = filling.get(kind)
            if not group or sum(member.numel() for member in (*group["params"], parameter)) > self._bucket_size:
                group = {
                    "params": [],
                    "treatment": treatment,
                    "is_copy": self._is_copy(name, parameter),
                    "tied": tied.get(name, ALONE),
                    "virtual_stages": users,
                    "shards": grid.shards_of(placement.is_expert),
                }
                filling[kind] = group
            groups = [other for other in groups if other is not group] + [group]  # it is full when its last member is
            group["params"].append(parameter)
        if self._zero == 3:
            # It lays all shards end to end, and experts that need no gather are used where they lie: keep them aligned.
            groups.sort(key=lambda group: not placement_of(group["params"][0]).is_expert)
        return ShardedOptimizer(groups, rule)

    def _tied_groups(self) -> dict[str, Group]:
        """Form, for each parameter that several ranks of the pipeline have, the group that holds one shard of it.

        Every rank must call this. It gets only the groups that it is in.
        """
        grid = self._grid
        table = np.array(grid.mesh.partition(["pipeline"])).T  # [stage, the ranks of that stage]
        groups = {}
        for name, users in self._tied.items():
            holders = sorted(set(users))
            if len(holders) > 1:
                groups[name] = Group.among(table[holders].T.tolist(), grid.backend)
        return {name: group for name, group in groups.items() if group.size > 1}

    def _is_copy(self, name: str, parameter: nn.Parameter) -> bool:
        """Return whether an earlier stage, replica or tensor rank holds the same values."""
        grid = self._grid
        is_tied_copy = name in self._tied and grid.pipeline.rank != self._tied[name][0]
        is_tensor_copy = grid.tensor.rank > 0 and not placement_of(parameter).is_split
        return is_tied_copy or grid.replicas.rank > 0 or is_tensor_copy

    @property
    def gradient_scale(self) -> float:
        """The factor by which a micro-batch's share of the loss is multiplied before its backward pass."""
        return self.state.loss_scale.get("cur_scale", 1.0)

    def step(
        self,
        micro_batches: Sequence[object],
        learning_rate: float,
        accepts: Callable[[Tensor, float], bool],
        run_pass: RunPass | None = None,
    ) -> StepResult:
        """Run the passes of these micro-batches, and update the weights if the gradient is finite and is accepted.

        `accepts` is asked, with this rank's share of the loss and the gradient's norm, if that is finite.

        `run_pass` is called in place of the model. The new weights may still be on their way when this returns: the
        model's forward pass waits for them, and any other reader must first call `state.finish_gathers()`.
        """

        def loss() -> Tensor:
            return sum(stage.losses, nothing) / grid.tensor.size

        def norm() -> float:
            return float(engine.optimizer._global_grad_norm)

        engine = self._engine
        stage = self._stage
        grid = self._grid
        optimizer = self.state.optimizer
        optimizer.may_update = cache(lambda: accepts(loss(), norm()))
        engine.set_train_batch_size(len(micro_batches) * grid.gradients.size)
        for group in engine.optimizer.param_groups:
            group["lr"] = learning_rate
        engine.optimizer.start_step(len(micro_batches))
        stage.queue = deque(micro_batches)
        stage.losses = []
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
        is_finite = engine.was_step_applied()
        applied = is_finite and optimizer.may_update()
        if applied:
            optimizer.updates += 1
        return StepResult(loss(), norm() if is_finite else torch.inf, applied, is_finite)

    def matrix_states(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield each state of the matrices that this rank updates whole: its name, values, and if it is a copy."""
        for matrix in self.state.optimizer.matrices.owned():
            name = matrix.parameter.name
            is_copy = self._is_copy(name, self.model.get_parameter(name))
            for key, values in matrix.state.items():
                yield f"{matrix.name}.{key}", values, is_copy

    def fill_frozen(self, source: Callable[[str], Read]) -> None:
        """Fill each frozen parameter from the reader that `source` returns for its name. Every rank must call this."""
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                with self.state.filling(parameter) as (offset, values):
                    start, values = placement_of(parameter).clip(values, offset)
                    fill(values, start, source(name))

    def fragments(self) -> Iterator[Fragment]:
        """Yield this rank's range of each parameter that learns, with views of its fp32 weights and state."""
        for name, parameter in self.learning.items():
            share = self.state.share_of(parameter)
            if share is None:
                continue
            offset, weights, state = share
            placement = placement_of(parameter)
            start, weights = placement.clip(weights, offset)
            if len(weights):
                state = {key: values[: len(weights)] for key, values in state.items()}
                yield Fragment(name, placement, start, weights, state, self._is_copy(name, parameter))


def _hook_gradient(parameter: nn.Parameter, tensor: Group) -> None:
    """Have a parameter's gradient lose its fixed rows, and an ordinary one's be the same on every tensor rank."""
    placement = placement_of(parameter)
    if placement.fixed_rows:
        parameter.register_hook(partial(_without_rows, placement.fixed_rows))
    if tensor.size == 1:
        return
    if placement.has_partial_gradient:
        parameter.register_hook(lambda gradient: tensor.sum_(gradient.clone(memory_format=torch.contiguous_format)))
    elif placement.is_ordinary:  # as `with_one_gradient` does for its input
        parameter.register_hook(lambda gradient: tensor.sum_((gradient / tensor.size).contiguous()))


def _without_rows(count: int, gradient: Tensor) -> None:
    """Zero the first `count` rows of a gradient, in place."""
    gradient[:count] = 0
