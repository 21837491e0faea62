"""ZeRO 3: DeepSpeed's own, gathering a whole layer at a time so that the layer can be compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyheads.parallel.deepspeed.library import deepspeed
from manyheads.parallel.grid import Grid

GATHERED_BYTES = 2 << 30  # weights up to this size are kept whole during validation


def gather_whole(layer: nn.Module) -> None:
    """Hook the layer, and none of its parts. Call this before the engine is made."""
    deepspeed.utils.set_z3_leaf_modules(layer, [type(layer)])
    forward = layer.forward

    def forgetting_weights(*arguments: Any, **options: Any) -> Any:
        with _saving_by_reference([parameter for parameter in layer.parameters() if parameter.numel()]):
            return forward(*arguments, **options)

    layer.forward = forgetting_weights  # type: ignore[method-assign]


def _saving_by_reference(parameters: list[nn.Parameter]) -> Any:
    """Autograd saves views of the weights, such as their transposes, and a view would keep the gathered memory after
    ZeRO has let it go. So note where each view lies, and take it again from what the backward pass gathers."""
    extents = [(parameter.data_ptr(), parameter.nbytes, parameter) for parameter in parameters]

    def pack(saved: Tensor) -> Any:
        address = saved.data_ptr()
        for start, size, parameter in extents:
            if 0 <= address - start < size:
                return parameter, saved.shape, saved.stride(), (address - start) // saved.element_size()
        return saved.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        parameter, shape, strides, offset = packed
        return parameter.data.as_strided(shape, strides, parameter.storage_offset() + offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _reduce_scatter(whole: Tensor, shard: Tensor, group: Any = None) -> None:
    """DeepSpeed's does it in place. For GPUs that talk over gloo, it then copies the input back over the result.

    The input comes divided by the count of ranks, and we want the sum.
    """
    deepspeed.comm.reduce_scatter_fn(reduced := torch.empty_like(shard), whole, group=group)
    torch.mul(reduced, len(whole) // len(shard), out=shard)


class Zero3(deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3):
    @classmethod
    def extending(cls, zero: Any, grid: Grid) -> "Zero3":
        """The engine makes its own, from some forty settings."""
        zero.__class__, zero._grid = cls, grid
        zero.partitions = list(zero.fp32_partitioned_groups_flat)
        deepspeed.runtime.comm.coalesced_collectives._torch_reduce_scatter_fn = _reduce_scatter
        if stream := zero.reduce_and_partition_stream:
            # After each backward pass DeepSpeed has the host wait for the reduction. The next kernels alone must.
            stream.synchronize = lambda: deepspeed.get_accelerator().current_stream().wait_stream(stream)
        return zero

    def start_step(self, passes: int) -> None:
        """Each pass is reduced by itself."""

    def step(self, closure: None = None) -> None:
        if self.offload_optimizer:  # the gradients are on their way to the host
            self._grid.backend.synchronize()
        super().step()
        self._grid.backend.synchronize()  # gathers have a stream of their own, which does not wait for these weights

    def update_working_copies(self) -> None:
        self._partition_all_parameters()
        for index in range(len(self.partitions)):
            self._reassign_or_swap_out_partitioned_parameters(index)
        self._grid.backend.synchronize()  # as after a step

    def locate(self, parameter: Any) -> tuple[int, Tensor, slice] | None:
        index, start, size = self.grad_position[self.get_param_id(parameter)]
        offset = size * dist.get_rank(self.dp_process_group)
        return offset, self.partitions[index], slice(start, start + max(min(size, parameter.ds_numel - offset), 0))

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        """ZeRO 3 prefetches by a trace of the training pass, which other passes must neither use nor spoil."""
        coordinator = self.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        sharded = [parameter for group in self.fp16_groups for parameter in group]
        fits = sum(parameter.ds_numel * parameter.element_size() for parameter in sharded) <= GATHERED_BYTES
        for parameter in sharded:
            parameter.ds_persist = fits  # once gathered it stays, and is not gathered again for each token
        yield
        for parameter in sharded:
            parameter.ds_persist = False
        self.update_working_copies()
