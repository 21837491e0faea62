"""DeepSpeed's two engines, with our ZeRO optimizers and a pipeline that knows its shapes."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.parallel.deepspeed.library import deepspeed, start_deepspeed
from manyheads.parallel.deepspeed.zero import BucketedZero
from manyheads.parallel.deepspeed.zero3 import Zero3, gather_whole
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import materialize, placement_of

pipe = deepspeed.runtime.pipe


def start_engine(
    stage: Any,
    new_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
    settings: dict[str, Any],
    dtype: torch.dtype,
    grid: Grid,
) -> Any:
    """For this rank's stage, which is on the meta device. It has `blocks()`, and with a pipeline `incoming()`."""
    start_deepspeed()
    topology = pipe.topology.PipeModelDataParallelTopology(grid.pipeline.size, grid.tensor.size, grid.data.size)
    with redirect_stdout(io.StringIO()):  # DeepSpeed prints its topology
        if grid.pipeline.size > 1:  # one layer a stage: the model has already been cut
            materialize(stage, grid.device, dtype)
            layers = [stage if number == grid.pipeline.rank else None for number in range(grid.pipeline.size)]
            module = pipe.PipelineModule(layers, topology=topology, partition_method="uniform", dynamic_shape=True)
            engine, mpu = _PipelineEngine, module.mpu()
        else:
            engine, mpu = _Engine, pipe.topology.PipelineParallelGrid(topology)
            is_partitioned = settings["zero_optimization"]["stage"] == 3
            module = (
                _partitioned(stage, settings, dtype, grid, mpu)
                if is_partitioned
                else materialize(stage, grid.device, dtype)
            )
        options = {"config": settings, "config_class": deepspeed.DeepSpeedConfig(settings, mpu), "mpu": mpu}
        return engine(grid, args=None, model=module, optimizer=new_optimizer(stage), **options)


def _partitioned(stage: Any, settings: dict[str, Any], dtype: torch.dtype, grid: Grid, mpu: Any) -> Any:
    """Each parameter is made on the device, and partitioned at once."""
    group = mpu.get_data_parallel_group()
    zero = deepspeed.zero.Init(data_parallel_group=group, config_dict_or_path=settings, dtype=dtype, mpu=mpu)
    materialize(stage, grid.device, dtype, lambda parameter: zero._convert_to_zero_parameters([parameter]))
    for block in stage.blocks():
        gather_whole(block)
    for parameter in stage.parameters():  # the norm must count every part of a split one, and one copy of any other
        parameter.tensor_model_parallel = placement_of(parameter).is_split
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
        """The training loop sums it, with the ranks' votes."""

    _INSTRUCTION_MAP = deepspeed.PipelineEngine._INSTRUCTION_MAP | {
        pipe.schedule.SendActivation: _send_activations,
        pipe.schedule.RecvActivation: _receive_activations,
    }
