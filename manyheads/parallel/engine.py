"""One rank's part of a model under DeepSpeed: ZeRO, mixed precision and the pipeline schedule."""

import io
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from manyheads.config.schema import Config, OptimizerConfig, Precision
from manyheads.parallel.deepspeed_internals import (
    InPlaceZero,
    OptimizerState,
    deepspeed,
    mark_for_norm,
    start_deepspeed,
    sum_tied_gradients_with,
)
from manyheads.parallel.engine_settings import deepspeed_settings, works_in_place
from manyheads.parallel.grid import Grid, Group, rank_table
from manyheads.parallel.names import is_among
from manyheads.parallel.parameters import Placement, placement_of
from manyheads.parallel.precision import DTYPES
from manyheads.parallel.stopwatch import Stopwatch
from manyheads.parallel.watchdog import beat


class StepResult(NamedTuple):
    loss: Tensor  # this rank's share: over all ranks, the shares add up to the step's loss
    grad_norm: float | Tensor  # before clipping
    applied: bool  # false on every rank if a gradient on any rank was not finite


@dataclass(frozen=True)
class Fragment:
    """The range of a parameter whose fp32 state this rank holds."""

    name: str
    placement: Placement
    start: int  # in the whole parameter, flattened
    weights: Tensor
    moments: list[Tensor]
    is_copy: bool  # another rank holds the same values, and saves them


class _Stage(nn.Module):
    """Feeds the model its micro-batches. DeepSpeed runs a stage's forward passes in order, so a queue serves."""

    def __init__(self, model: nn.Module, pipeline: Group, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.model, self.stopwatch = model, stopwatch
        self.is_first, self.is_last = pipeline.rank == 0, pipeline.rank == pipeline.size - 1
        self.queue: deque[Any] = deque()
        self.loss_factor = 1.0
        self.losses: list[Tensor] = []

    def forward(self, carried: Tensor) -> Tensor:
        beat()
        with self.stopwatch("forward"):
            output = self.model(self.queue.popleft(), None if self.is_first else carried)
        if not self.is_last:
            return output
        self.losses.append(output.detach())
        return output * self.loss_factor


class Engine:
    """Trains the model that `build` returns, called as `model(micro_batch, carried)`.

    The model returns its summed loss on the last stage, and on the others one float tensor, which is `carried` to
    the next. `tied` names each parameter that several layers use, with the stages that hold a copy. Weights start
    as zeros: fill `fragments()`, then call `state.update_working_copies()`.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        tied: dict[str, list[int]],
        config: Config,
        precision: Precision,
        grid: Grid,
    ) -> None:
        self._grid, self._tied = grid, tied
        self._tied_copies = {name for name, stages in tied.items() if grid.pipeline.rank != stages[0]}
        self.stopwatch = Stopwatch(grid.device)
        on_gpu = grid.device.type == "cuda"
        settings = deepspeed_settings(config, precision, on_gpu)
        start_deepspeed(grid)
        with redirect_stdout(io.StringIO()):  # DeepSpeed prints its topology
            self._engine = self._initialize(build, config, settings, DTYPES[precision])
        in_place = works_in_place(config.parallel.zero, config.parallel.offload, precision == "fp32", on_gpu)
        self._in_place = InPlaceZero(self._engine, grid.data) if in_place else None
        self.state = OptimizerState(self._engine)
        self._engine.optimizer.step = self.stopwatch("optimizer")(self._engine.optimizer.step)
        if grid.pipeline.size > 1:
            self._tie()

    def _initialize(self, build: Callable[[], nn.Module], config: Config, settings: dict, dtype: torch.dtype) -> Any:
        grid, pipe = self._grid, deepspeed.runtime.pipe
        topology = pipe.topology.PipeModelDataParallelTopology(grid.pipeline.size, grid.tensor.size, grid.data.size)
        mpu = pipe.topology.PipelineParallelGrid(topology) if grid.pipeline.size == 1 else None
        building: Any = nullcontext()
        if mpu and config.parallel.zero == 3:  # each parameter is partitioned as soon as it is made
            group = mpu.get_data_parallel_group()
            building = deepspeed.zero.Init(
                data_parallel_group=group, config_dict_or_path=settings, dtype=dtype, mpu=mpu
            )
        with building:
            self.model = build()
        module = self._stage = _Stage(self.model, grid.pipeline, self.stopwatch)
        frozen = {name for name, _ in self.model.named_parameters() if is_among(name, config.train.freeze)}
        for name in frozen:  # Adam never moves a weight whose gradients are all zero, and it is saved as any other
            self.model.get_parameter(name).register_hook(torch.zeros_like)
        adam = _adam(self._stage, () if mpu else self._tied, frozen, config.optimizer)
        if not mpu:  # one layer a stage: the model has already been cut
            layers = [self._stage if stage == grid.pipeline.rank else None for stage in range(grid.pipeline.size)]
            module = pipe.PipelineModule(layers, topology=topology, partition_method="uniform", dynamic_shape=True)
        for name, parameter in self.model.named_parameters():
            mark_for_norm(parameter, placement_of(parameter).is_split, name in self._tied_copies)
        return deepspeed.initialize(model=module, optimizer=adam, config=settings, mpu=mpu)[0]

    def _tie(self) -> None:
        grid = self._grid
        table = rank_table(grid.tensor.size, grid.pipeline.size, grid.data.size)
        parameters = dict(self.model.named_parameters())
        groups = {}
        for name, stages in self._tied.items():
            # The data ranks take part, so that ZeRO's later mean is over equal values and rounds alike on each
            # stage. Otherwise the copies drift apart.
            group = Group.among(table[stages].reshape(-1, grid.tensor.size).T.tolist() if stages[1:] else [])
            if group.size > 1:
                groups[parameters[name]] = group
        sum_tied_gradients_with(
            self._engine,
            list(groups),
            lambda parameter, gradient: groups[parameter].sum_(gradient).div_(grid.data.size),
        )

    def step(self, micro_batches: Sequence[Any], tokens: int, learning_rate: float) -> StepResult:
        """One update. `tokens` is the count that the loss is divided by, over all ranks."""
        engine, stage, grid = self._engine, self._stage, self._grid
        shares = len(micro_batches) * grid.data.size
        engine.set_train_batch_size(shares)
        for group in engine.optimizer.param_groups:
            group["lr"] = learning_rate
        if self._in_place:
            self._in_place.clear_gradients()
        stage.queue, stage.losses = deque(micro_batches), []
        stage.loss_factor = shares / tokens  # DeepSpeed takes the mean over micro-batches and data ranks
        nothing = torch.zeros((), device=grid.device)
        if grid.pipeline.size > 1:
            engine.train_batch(repeat((nothing, nothing)))
        else:
            while stage.queue:
                engine.set_gradient_accumulation_boundary(len(stage.queue) == 1)
                engine.backward(engine(nothing))
                engine.step()
        loss = sum(stage.losses, nothing) / (tokens * grid.tensor.size)
        return StepResult(loss, engine.get_global_grad_norm(), engine.was_step_applied())

    def fragments(self) -> Iterator[Fragment]:
        for name, parameter in self.model.named_parameters():
            if (share := self.state.share_of(parameter)) is None:
                continue
            placement = placement_of(parameter)
            (start, weights), *moments = (placement.clip(values, share[0]) for values in share[1])
            is_copy = name in self._tied_copies or (self._grid.tensor.rank > 0 and not placement.is_split)
            if len(weights):
                yield Fragment(name, placement, start, weights, [values for _, values in moments], is_copy)


def _adam(stage: _Stage, tied: Collection[str], frozen: set[str], config: OptimizerConfig) -> torch.optim.AdamW:
    """Weight decay is for matrices that learn.

    A tied one has a group to itself, so that every stage partitions it alike.
    """
    groups: dict[str, list[nn.Parameter]] = {kind: [] for kind in ("decaying", "others", *tied)}
    for name, parameter in stage.model.named_parameters():
        decays = len(placement_of(parameter).shape) > 1 and name not in frozen
        groups[name if name in tied else "decaying" if decays else "others"].append(parameter)
    for number, members in enumerate(groups.values()):
        if not members:  # each group's norm is a collective over all stages, so every stage needs every group
            members.append(nn.Parameter(torch.zeros(1)))
            stage.register_parameter(f"placeholder_{number}", members[0])
    return torch.optim.AdamW(
        [
            {"params": members, "weight_decay": config.weight_decay * (kind not in ("others", *frozen))}
            for kind, members in groups.items()
        ],
        betas=config.betas,
        eps=config.eps,
        fused=True,
    )
