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
from manyheads.parallel.deepspeed.library import deepspeed, start_deepspeed
from manyheads.parallel.deepspeed.zero import BucketedZero
from manyheads.parallel.deepspeed.zero3 import Zero3, gather_whole
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.parallel.interleaving import Pass, timetable
from manyheads.parallel.parameters import materialize, placement_of

pipe = deepspeed.runtime.pipe

_SENDS_UNDER_WAY = 4  # each keeps its tensor until it is waited for


def start_engine(
    stage: Any,
    new_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
    settings: dict[str, Any],
    dtype: torch.dtype,
    grid: Grid,
) -> Any:
    """For this rank's stage, which is on the meta device. It is an `engine._Stage`."""
    start_deepspeed()
    topology = pipe.topology.PipeModelDataParallelTopology(grid.pipeline.size, grid.tensor.size, grid.gradients.size)
    handles = {is_expert: _handle(grid.shards_of(is_expert)) for is_expert in (False, True)}
    with redirect_stdout(io.StringIO()):  # DeepSpeed prints its topology
        if grid.pipeline.size > 1:  # one layer a stage: the model has already been cut
            materialize(stage, grid.device, dtype)
            layers = [stage if number == grid.pipeline.rank else None for number in range(grid.pipeline.size)]
            module = pipe.PipelineModule(layers, topology=topology, partition_method="uniform", dynamic_shape=True)
            engine, mpu = _InterleavedEngine if stage.virtual_stages > 1 else _PipelineEngine, module.mpu()
        else:
            engine, mpu = _Engine, pipe.topology.PipelineParallelGrid(topology)
            is_partitioned = settings["zero_optimization"]["stage"] == 3
            module = (
                _partitioned(stage, settings, dtype, grid, mpu, handles)
                if is_partitioned
                else materialize(stage, grid.device, dtype)
            )
        options = {"config": settings, "config_class": deepspeed.DeepSpeedConfig(settings, mpu), "mpu": mpu}
        optimizer = new_optimizer(stage)
        for group in optimizer.param_groups:
            group["handle"] = handles[placement_of(group["params"][0]).is_expert]
        return engine(grid, args=None, model=module, optimizer=optimizer, **options)


def _handle(group: Group) -> Any:
    """DeepSpeed needs a process group even for one rank."""
    return group.exchange.handle if group.exchange else dist.new_group(group.members, use_local_synchronization=True)


def _partitioned(
    stage: Any, settings: dict[str, Any], dtype: torch.dtype, grid: Grid, mpu: Any, handles: dict[bool, Any]
) -> Any:
    """Each parameter is made on the device, and partitioned at once."""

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
    def __init__(self, grid: Grid, **options: Any) -> None:
        self._ranks = grid
        super().__init__(**options)

    def _broadcast_model(self) -> None:
        """The weights are zeros until each rank loads its own."""

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> str:
        """And not `BF16_Optimizer`, so that bf16 runs the code that the other precisions do."""
        return deepspeed.runtime.engine.ZERO_OPTIMIZATION

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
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
            partition_grads=self.zero_optimization_partition_gradients(),
            parameter_alignment=True,  # tensor cores and compiled kernels need 16 bytes
        )


class _PipelineEngine(_Engine, deepspeed.PipelineEngine):
    """DeepSpeed sends each activation's shape ahead of it, and the receiver waits for the device to read that."""

    def _send_activations(self, buffer_id: int) -> None:
        pipe.p2p.send(self.pipe_buffers["outputs"][buffer_id], self.next_stage)

    def _receive_activations(self, buffer_id: int) -> None:
        incoming: Tensor = self.module.forward_funcs[0].incoming()
        pipe.p2p.recv(incoming, self.prev_stage)
        self.pipe_buffers["inputs"][buffer_id] = incoming.requires_grad_()

    def _aggregate_total_loss(self) -> None:
        """The training loop sums it, with the ranks' votes. So only let go of the passes' outputs.

        They would keep autograd's nodes for the parameters, which stay on the stream of the pass that made them. A
        CUDA graph is captured on another stream, and could not use those.
        """
        self.loss = None
        self.pipe_buffers["outputs"] = [None] * len(self.pipe_buffers["outputs"])

    _INSTRUCTION_MAP = deepspeed.PipelineEngine._INSTRUCTION_MAP | {
        pipe.schedule.SendActivation: _send_activations,
        pipe.schedule.RecvActivation: _receive_activations,
    }


class _InterleavedEngine(_PipelineEngine):
    """DeepSpeed's instructions know of one stage a rank, so these passes are ours. The step that follows is its own."""

    def _exec_schedule(self, _: Any) -> None:
        stage, pipeline = self.module.forward_funcs[0], self._ranks.pipeline
        exchange, batches, last = pipeline.exchange, list(stage.queue), pipeline.size * stage.virtual_stages - 1
        assert exchange
        given: dict[Pass, Tensor] = {}  # what each pass starts from: activations, or their gradient
        arriving: dict[Pass, Wait] = {}
        kept: dict[Pass, tuple[Tensor | None, Tensor]] = {}  # for a backward pass, the input and output of the forward
        sends: deque[Wait] = deque()
        for action, this in timetable(pipeline.rank, pipeline.size, stage.virtual_stages, len(batches)):
            batch, virtual_stage = batches[this.micro_batch], this.stage // pipeline.size
            if action == "receive":
                sender = pipeline.members[(this.stage + (1 if this.is_backward else -1)) % pipeline.size]
                given[this] = stage.room(batch, virtual_stage, for_gradient=this.is_backward)
                arriving[this] = exchange.begin_receive_(given[this], sender)
            elif action == "send":
                sends.append(exchange.begin_send(given.pop(this), pipeline.members[this.stage % pipeline.size]))
                if len(sends) > _SENDS_UNDER_WAY:
                    sends.popleft()()
            else:
                arriving.pop(this, done)()
                following, start = this.following(last + 1), given.pop(this, None)
                if this.is_backward:
                    carried, output = kept.pop(this)
                    output.backward(start)
                    result = None if carried is None else carried.grad
                else:
                    output = stage.run(batch, None if start is None else start.requires_grad_(), virtual_stage)
                    kept[this._replace(is_backward=True)], result = (start, output), output.detach()
                    if this.stage == last:
                        result = torch.full_like(output, self.optimizer.loss_scale / len(batches))
                if following and result is not None:
                    given[following] = result
        for wait in sends:
            wait()
        self._exec_reduce_grads()
        self._exec_optimizer_step()
