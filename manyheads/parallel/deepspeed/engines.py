"""DeepSpeed's engines, with our ZeRO optimizers and a pipeline that knows its shapes."""

import io
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyheads.backends.exchange import Wait, done
from manyheads.parallel.buckets import Deferred
from manyheads.parallel.deepspeed.library import deepspeed, start_deepspeed
from manyheads.parallel.deepspeed.zero import BucketedZero
from manyheads.parallel.deepspeed.zero3 import Zero3, gather_whole
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.parallel.parameters import materialize, placement_of
from manyheads.parallel.timetable import Pass, Schedule, timetable

pipe = deepspeed.runtime.pipe

_SENDS_UNDER_WAY = 4  # each keeps its tensor until it is waited for


def start_engine(
    stage: Any,
    new_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
    settings: dict[str, Any],
    dtype: torch.dtype,
    grid: Grid,
) -> Any:
    """Give this rank's stage its memory and its optimizer, and return the DeepSpeed engine that trains it.

    `stage` is an `engine._Stage`, on the meta device.
    """
    start_deepspeed()
    topology = pipe.topology.PipeModelDataParallelTopology(grid.pipeline.size, grid.tensor.size, grid.gradients.size)
    handles = {is_expert: _handle(grid.shards_of(is_expert)) for is_expert in (False, True)}
    with redirect_stdout(io.StringIO()):  # DeepSpeed prints its topology
        if grid.pipeline.size > 1:  # one layer a stage: the model has already been cut
            materialize(stage, grid.device, dtype)
            layers = [stage if number == grid.pipeline.rank else None for number in range(grid.pipeline.size)]
            module = pipe.PipelineModule(layers, topology=topology, partition_method="uniform", dynamic_shape=True)
            is_plain = stage.virtual_stages == settings["zero_optimization"]["stage"] == 1 and not stage.zero_bubble
            engine_class: Any = _PipelineEngine if is_plain else _TimetableEngine
            mpu = module.mpu()
        else:
            engine_class = _Engine
            mpu = pipe.topology.PipelineParallelGrid(topology)
            if settings["zero_optimization"]["stage"] == 3:
                module = _partitioned(stage, settings, dtype, grid, mpu, handles)
            else:
                module = materialize(stage, grid.device, dtype)
        options = {"config": settings, "config_class": deepspeed.DeepSpeedConfig(settings, mpu), "mpu": mpu}
        optimizer = new_optimizer(stage)
        for group in optimizer.param_groups:
            group["handle"] = handles[placement_of(group["params"][0]).is_expert]
        return engine_class(grid, args=None, model=module, optimizer=optimizer, **options)


def _handle(group: Group) -> Any:
    """Return the group's torch.distributed process group, and make one for a single rank: DeepSpeed needs it."""
    return group.exchange.handle if group.exchange else dist.new_group(group.members, use_local_synchronization=True)


def _partitioned(
    stage: Any, settings: dict[str, Any], dtype: torch.dtype, grid: Grid, mpu: Any, handles: dict[bool, Any]
) -> Any:
    """Give the stage its memory under ZeRO 3, and return it.

    Each parameter is made on the device, and partitioned at once.
    """

    def partition(parameter: Any) -> None:
        parameter.ds_zero_partition_process_group = handles[placement_of(parameter).is_expert]
        zero._convert_to_zero_parameters([parameter])

    group = mpu.get_data_parallel_group()
    zero = deepspeed.zero.Init(data_parallel_group=group, config_dict_or_path=settings, dtype=dtype, mpu=mpu)
    materialize(stage, grid.device, dtype, partition)
    for block in stage.blocks():
        gather_whole(block)
    return stage


class _Engine(deepspeed.DeepSpeedEngine):
    """DeepSpeed's engine, with our ZeRO optimizers in place of its own."""

    def __init__(self, grid: Grid, **options: Any) -> None:
        self._ranks = grid
        super().__init__(**options)

    def _broadcast_model(self) -> None:
        """Broadcast nothing. The weights are zeros until each rank loads its own."""

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> str:
        """Choose ZeRO, and not `BF16_Optimizer`, so that bf16 runs the code that the other precisions do."""
        return deepspeed.runtime.engine.ZERO_OPTIMIZATION

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
        """Return the optimizer wrapped in `Zero3`, or under ZeRO 1 and 2 in `BucketedZero`."""
        if self.zero_optimization_partition_weights():
            return Zero3.extending(super()._configure_zero_optimizer(optimizer), self._ranks)
        return BucketedZero(
            self._ranks,
            optimizer,
            self.param_names,
            timers=None,
            optimizer_params=None,
            dynamic_loss_scale=self.dynamic_loss_scale(),
            dynamic_loss_args=self.dynamic_loss_scale_args(),
            clip_grad=self.gradient_clipping(),
            dp_process_group=self.seq_data_parallel_group,
            offload_optimizer_config=self.zero_offload_optimizer(),
            mpu=self.mpu,
            partition_grads=self._config.zero_optimization_stage == 2,
            parameter_alignment=True,  # tensor cores and compiled kernels need 16 bytes
        )


class _PipelineEngine(_Engine, deepspeed.PipelineEngine):
    """DeepSpeed's pipeline engine, for stages that know the shapes of what they receive.

    DeepSpeed's own sends each activation's shape ahead of it, and the receiver waits for the device to read that.
    """

    def _send_activations(self, buffer_id: int) -> None:
        """Send a pass's output to the next stage, without its shape."""
        pipe.p2p.send(self.pipe_buffers["outputs"][buffer_id], self.next_stage)

    def _receive_activations(self, buffer_id: int) -> None:
        """Receive the next pass's input from the stage before."""
        incoming: Tensor = self.module.forward_funcs[0].incoming()
        pipe.p2p.recv(incoming, self.prev_stage)
        self.pipe_buffers["inputs"][buffer_id] = incoming.requires_grad_()

    def _aggregate_total_loss(self) -> None:
        """Only let go of the passes' outputs, since the training loop sums the loss, with the ranks' votes.

        They would keep autograd's nodes for the parameters, which stay on the stream of the pass that made them. A
        CUDA graph is captured on another stream, and could not use those.
        """
        self.loss = None
        self.pipe_buffers["outputs"] = [None] * len(self.pipe_buffers["outputs"])

    _INSTRUCTION_MAP = deepspeed.PipelineEngine._INSTRUCTION_MAP | {
        pipe.schedule.SendActivation: _send_activations,
        pipe.schedule.RecvActivation: _receive_activations,
    }


class _TimetableEngine(_PipelineEngine):
    """The pipeline engine for virtual stages, zero bubble and ZeRO 2, which follows `timetable`.

    DeepSpeed's instructions know of none of those, so these passes are ours. The step that follows is its own.
    """

    def zero_optimization_stage(self) -> int:
        """Claim ZeRO 1, since DeepSpeed's pipeline refuses ZeRO 2. Our buckets divide the gradients all the same."""
        return 1

    def _exec_schedule(self, _: Any) -> None:
        """Run a step's passes and exchanges by the timetable, then reduce the gradients and update the weights."""
        _Passes(self.module.forward_funcs[0], self._ranks.pipeline, self.optimizer).run()
        self._exec_reduce_grads()
        self._exec_optimizer_step()


class _Passes:
    """One rank's passes of one step, with all that is under way between them."""

    def __init__(self, stage: Any, pipeline: Group, zero: BucketedZero) -> None:
        assert pipeline.exchange
        self._stage = stage
        self._pipeline = pipeline
        self._exchange = pipeline.exchange
        self._zero = zero
        self._schedule = Schedule(pipeline.size, stage.virtual_stages, stage.zero_bubble)
        self._stages = pipeline.size * stage.virtual_stages
        self._batches = list(stage.queue)
        self._inputs: dict[Pass, Tensor] = {}  # what each pass starts from: activations, or their gradient
        self._arriving: dict[Pass, Wait] = {}
        self._kept: dict[Pass, tuple[Tensor | None, Tensor]] = {}  # for a backward pass, the forward's input and output
        self._deferred: dict[Pass, Deferred] = {}
        self._sends: deque[Wait] = deque()

    def run(self) -> None:
        """Do all that the timetable says."""
        actions = {"receive": self._receive, "send": self._send, "run": self._pass, "weights": self._weights}
        for action, current in timetable(self._schedule, self._pipeline.rank, len(self._batches)):
            actions[action](current, current.stage // self._pipeline.size)
        for wait in self._sends:
            wait()

    def _receive(self, current: Pass, virtual_stage: int) -> None:
        sending_stage = current.stage + 1 if current.is_backward else current.stage - 1
        sender = self._pipeline.members[sending_stage % self._pipeline.size]
        room = self._stage.room(self._batches[current.micro_batch], virtual_stage, for_gradient=current.is_backward)
        self._inputs[current] = room
        self._arriving[current] = self._exchange.begin_receive_(room, sender)

    def _send(self, current: Pass, _: int) -> None:
        receiver = self._pipeline.members[current.stage % self._pipeline.size]
        self._sends.append(self._exchange.begin_send(self._inputs.pop(current), receiver))
        if len(self._sends) > _SENDS_UNDER_WAY:
            self._sends.popleft()()  # wait for the oldest

    def _pass(self, current: Pass, virtual_stage: int) -> None:
        """Wait for a pass's input, run it, and keep its result for the pass that follows."""
        self._arriving.pop(current, done)()
        run = self._backward if current.is_backward else self._forward
        result = run(current, virtual_stage, self._inputs.pop(current, None))
        following = current.following(self._stages)
        if following and result is not None:
            self._inputs[following] = result

    def _forward(self, current: Pass, virtual_stage: int, carried: Tensor | None) -> Tensor:
        batch = self._batches[current.micro_batch]
        output = self._stage.run(batch, None if carried is None else carried.requires_grad_(), virtual_stage)
        self._kept[current._replace(is_backward=True)] = (carried, output)
        if current.stage == self._stages - 1:
            return torch.full_like(output, self._zero.loss_scale / len(self._batches))
        return output.detach()

    def _backward(self, current: Pass, virtual_stage: int, gradient: Tensor | None) -> Tensor | None:
        carried, output = self._kept.pop(current)
        if self._schedule.defers(current.stage):
            self._expect_gradients(None)
            with self._zero.reducer.deferring() as self._deferred[current]:
                output.backward(gradient)
        else:
            self._expect_gradients(virtual_stage)
            output.backward(gradient)
        return None if carried is None else carried.grad

    def _weights(self, current: Pass, virtual_stage: int) -> None:
        self._expect_gradients(virtual_stage)
        self._zero.reducer.catch_up(self._deferred.pop(current))

    def _expect_gradients(self, virtual_stage: int | None) -> None:
        """Say whose gradients come next, if each pass's are reduced, as under ZeRO 2."""
        if self._zero.partition_gradients:
            self._zero.reducer.begin_pass(virtual_stage)
