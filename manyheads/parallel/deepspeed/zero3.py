"""ZeRO 3: DeepSpeed's own, gathering a whole layer at a time so that the layer can be compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyheads.parallel.deepspeed.library import deepspeed
from manyheads.parallel.deepspeed.zero import clip_and_update
from manyheads.parallel.grid import Grid

GATHERED_SHARE = 0.5  # of the free memory, which whole weights may take during validation


def gather_whole(layer: nn.Module) -> None:
    """Hook the layer, and none of its parts. Call this before the engine is made."""
    deepspeed.utils.set_z3_leaf_modules(layer, [type(layer)])
    forward = layer.forward

    def forgetting_weights(*arguments: Any, **options: Any) -> Any:
        with _saving_by_reference([parameter for parameter in layer.parameters() if parameter.numel()]):
            return forward(*arguments, **options)

    layer.forward = forgetting_weights  # type: ignore[method-assign]
    if any(parameter.requires_grad for parameter in layer.parameters()):
        layer.register_forward_pre_hook(_needing_a_gradient)


def _needing_a_gradient(_: nn.Module, arguments: tuple) -> tuple:
    """DeepSpeed reduces a layer's gradients once its input has one. After frozen layers, that would be at once."""
    x, *others = arguments
    return x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_(), *others


def hold_parameters_as_zero3_does(model: nn.Module) -> None:
    """Give a model outside the engine DeepSpeed's kind of parameter table, which compiled code checks the type of."""
    for module in model.modules():
        deepspeed.runtime.zero.parameter_offload.ensure_zero_ordered_dict(module)


def skip_comparing_traces() -> None:
    """For a rank that has no real peers."""
    deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None


def _saving_by_reference(parameters: list[nn.Parameter]) -> Any:
    """Autograd saves views of the weights, such as their transposes, and a view would keep the gathered memory after
    ZeRO has let it go. So note where each view lies, and take it again from what the backward pass gathers."""
    extents = [(parameter.untyped_storage()._cdata, parameter.storage_offset(), parameter) for parameter in parameters]

    def pack(saved: Tensor) -> Any:
        memory, offset = saved.untyped_storage()._cdata, saved.storage_offset()
        for storage, start, parameter in extents:
            if storage == memory and 0 <= offset - start < parameter.numel():
                return parameter, saved.shape, saved.stride(), offset - start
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
        zero.groups = [zero.optimizer.param_groups[index] for index in zero.sub_group_to_group_id.values()]
        deepspeed.runtime.comm.coalesced_collectives._torch_reduce_scatter_fn = _reduce_scatter
        if stream := zero.reduce_and_partition_stream:
            # After each backward pass DeepSpeed has the host wait for the reduction. The next kernels alone must.
            stream.synchronize = lambda: deepspeed.get_accelerator().current_stream().wait_stream(stream)
        return zero

    def start_step(self, passes: int) -> None:
        """Each pass is reduced by itself."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        """DeepSpeed's updates one partition after another, so ranks could not work on different matrices at once."""
        grid = self._grid
        if self.offload_optimizer:  # the gradients are on their way to the host
            grid.backend.synchronize()
        self._pre_step()
        if not self.offload_optimizer:
            gradients = self.grad_partitions_flat_buffer.split([len(partition) for partition in self.partitions])
            for partition, gradient in zip(self.partitions, gradients, strict=True):
                partition.grad = gradient
        for partition in self.partitions if grid.replicas.size > 1 else ():
            partition.grad.copy_(grid.replicas.sum_(partition.grad.to(grid.device)))
        self._partition_all_parameters()
        clip_and_update(self, grid)
        self._overflow_clean_up(self.loss_scale)  # which only forgets the step's gradients

    def overlap_gathers(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        """DeepSpeed's own hooks gather each layer ahead of its use."""

    def finish_gathers(self) -> None:
        """None outlasts a pass."""

    def begin_gathers(self) -> None:
        """Round this rank's updated weights to the working type. The passes gather them."""
        self._partition_all_parameters()
        for index in range(len(self.partitions)):
            self._reassign_or_swap_out_partitioned_parameters(index)
        self._grid.backend.synchronize()  # gathers have a stream of their own, which does not wait for these weights

    def locate(self, parameter: Any) -> tuple[int, Tensor, slice] | None:
        index, start, size = self.grad_position[self.get_param_id(parameter)]
        offset = size * dist.get_rank(parameter.ds_process_group)
        return offset, self.partitions[index], slice(start, start + max(min(size, parameter.ds_numel - offset), 0))

    def division_of(self, parameter: Any) -> tuple[int, int, int, Tensor, int]:
        """As `matrices.Sharded` has it."""
        index, start, size = self.grad_position[self.get_param_id(parameter)]
        return parameter.ds_numel, 0, size, self.partitions[index], start

    @contextmanager
    def filling(self, frozen: Any) -> Iterator[tuple[int, Tensor]]:
        """An offset in the flattened parameter and the values from there, to write."""
        shard = frozen.ds_tensor.data
        offset = len(shard) * dist.get_rank(frozen.ds_process_group)
        yield offset, shard[: max(frozen.ds_numel - offset, 0)]

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        """ZeRO 3 prefetches by a trace of the training pass, which other passes must neither use nor spoil.

        Weights that fit on every rank stay once they are gathered, and are not gathered again for each token.
        """
        coordinator, grid = self.parameter_offload.get_param_coordinator(), self._grid
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        sharded = list(self.module.parameters())
        size = sum(parameter.ds_numel * parameter.element_size() for parameter in sharded)
        lacks_room = torch.tensor(int(size > GATHERED_SHARE * grid.backend.free_memory()), device=grid.device)
        for parameter in () if grid.world.max_(lacks_room) else sharded:
            parameter.is_external_param = True  # the only kind that DeepSpeed never lets go, with or without a trace
        yield
        for parameter in sharded:
            parameter.is_external_param = False
        self.begin_gathers()
