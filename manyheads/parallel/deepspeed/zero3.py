"""ZeRO 3: DeepSpeed's own, gathering a whole layer at a time so that the layer can be compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyheads.parallel.checksums import Copies
from manyheads.parallel.deepspeed.library import deepspeed
from manyheads.parallel.deepspeed.zero import clip_and_update
from manyheads.parallel.grid import Grid

GATHERED_SHARE = 0.5  # of the free memory, which whole weights may take during validation


def gather_whole(layer: nn.Module) -> None:
    """Have ZeRO 3 gather all of a layer's weights at once, and not part by part.

    Call this before the engine is made.
    """
    deepspeed.utils.set_z3_leaf_modules(layer, [type(layer)])
    forward = layer.forward

    def forgetting_weights(*arguments: Any, **options: Any) -> Any:
        """Run the layer, without letting autograd keep its gathered weights."""
        with _saving_by_reference([parameter for parameter in layer.parameters() if parameter.numel()]):
            return forward(*arguments, **options)

    layer.forward = forgetting_weights  # type: ignore[method-assign]
    if any(parameter.requires_grad for parameter in layer.parameters()):
        layer.register_forward_pre_hook(_needing_a_gradient)


def _needing_a_gradient(_: nn.Module, arguments: tuple) -> tuple:
    """Return a layer's arguments, with the first made to require a gradient if gradients are on.

    DeepSpeed reduces a layer's gradients once its input has one. After frozen layers, that would be at once.
    """
    x, *others = arguments
    if not x.requires_grad and torch.is_grad_enabled():
        x = x.detach().requires_grad_()
    return x, *others


def hold_parameters_as_zero3_does(model: nn.Module) -> None:
    """Give a model outside the engine DeepSpeed's kind of parameter table, which compiled code checks the type of."""
    for module in model.modules():
        deepspeed.runtime.zero.parameter_offload.ensure_zero_ordered_dict(module)


def skip_comparing_traces() -> None:
    """Stop DeepSpeed from comparing its trace of a pass with other ranks', for a rank that has no real peers."""
    deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None


def _saving_by_reference(parameters: list[nn.Parameter]) -> Any:
    """Return a context in which autograd saves a view of one of these parameters as a note of where it lies.

    Autograd saves views of the weights, such as their transposes, and a view would keep the gathered memory after ZeRO
    has let it go. So take each view again from what the backward pass gathers.

    Any other tensor goes to the hooks that were in force before, which may offload it.
    """
    outer_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack_other, unpack_other = outer_hooks or (Tensor.detach, lambda saved: saved)
    extents = [(parameter.untyped_storage()._cdata, parameter.storage_offset(), parameter) for parameter in parameters]

    def pack(saved: Tensor) -> Any:
        memory = saved.untyped_storage()._cdata
        offset = saved.storage_offset()
        for storage, start, parameter in extents:
            if storage == memory and 0 <= offset - start < parameter.numel():
                return parameter, (saved.shape, saved.stride(), offset - start)
        return None, pack_other(saved)

    def unpack(packed: Any) -> Tensor:
        parameter, content = packed
        if parameter is None:
            return unpack_other(content)
        shape, strides, offset = content
        return parameter.data.as_strided(shape, strides, parameter.storage_offset() + offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _reduce_scatter(own_squares: list[Tensor] | None, whole: Tensor, shard: Tensor, group: Any = None) -> None:
    """Write this rank's part of the sum of every rank's `whole` to `shard`, in place of DeepSpeed's function.

    DeepSpeed's does it in place. For GPUs that talk over gloo, it then copies the input back over the result.

    The input comes divided by the count of ranks, and we want the sum.
    """
    if own_squares is not None:
        own_squares.append(whole.norm(dtype=torch.float32) ** 2)
    reduced = torch.empty_like(shard)
    deepspeed.comm.reduce_scatter_fn(reduced, whole, group=group)
    torch.mul(reduced, len(whole) // len(shard), out=shard)


class Zero3(deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3):
    """DeepSpeed's optimizer for ZeRO 3, with our update and with the methods that `BucketedZero` has."""

    @classmethod
    def extending(cls, zero: Any, grid: Grid) -> "Zero3":
        """Turn the ZeRO 3 optimizer that the engine has made, from some forty settings, into one of this class."""
        zero.__class__ = cls
        zero._grid = grid
        zero.partitions = list(zero.fp32_partitioned_groups_flat)
        zero.groups = [zero.optimizer.param_groups[index] for index in zero.sub_group_to_group_id.values()]
        zero.note_own_gradients(None)
        if stream := zero.reduce_and_partition_stream:
            # After each backward pass DeepSpeed has the host wait for the reduction. The next kernels alone must.
            stream.synchronize = lambda: deepspeed.get_accelerator().current_stream().wait_stream(stream)
        return zero

    def start_step(self, passes: int) -> None:
        """Do nothing, since each pass is reduced by itself."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        """Sum the partitions' gradients over the replicas, then clip and update them all at once.

        DeepSpeed's updates one partition after another, so ranks could not work on different matrices at once.
        """
        grid = self._grid
        if self.offload_optimizer:  # the gradients are on their way to the host
            grid.backend.synchronize()
        self._pre_step()
        if not self.offload_optimizer:
            gradients = self.grad_partitions_flat_buffer.split([len(partition) for partition in self.partitions])
            for partition, gradient in zip(self.partitions, gradients, strict=True):
                partition.grad = gradient
        if grid.replicas.size > 1:
            for partition in self.partitions:
                partition.grad.copy_(grid.replicas.sum_(partition.grad.to(grid.device)))
        self._partition_all_parameters()
        clip_and_update(self, grid)
        self._overflow_clean_up(self.loss_scale)  # which only forgets the step's gradients

    def overlap_gathers(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        """Do nothing, since DeepSpeed's own hooks gather each layer ahead of its use."""

    def finish_gathers(self) -> None:
        """Do nothing, since no gather outlasts a pass."""

    def begin_gathers(self) -> None:
        """Round this rank's updated weights to the working type. The passes gather them."""
        self._partition_all_parameters()
        for index in range(len(self.partitions)):
            self._reassign_or_swap_out_partitioned_parameters(index)
        self._grid.backend.synchronize()  # gathers have a stream of their own, which does not wait for these weights

    def note_own_gradients(self, squares: list[Tensor] | None) -> None:
        """Have the squared norms of this rank's gradients be added to a list before they are reduced, or to none."""
        deepspeed.runtime.comm.coalesced_collectives._torch_reduce_scatter_fn = partial(_reduce_scatter, squares)

    def unshared_working_copies(self) -> list[Tensor]:
        """Return this rank's shards of the weights in the working type."""
        return list(self.fp16_partitioned_groups_flat)

    def copies(self) -> list[Copies]:
        """Return the fp32 weights, if replicas under hybrid sharding have the same."""
        replicas = self._grid.replicas
        return [Copies(replicas, self.partitions, [])] if replicas.size > 1 else []

    def locate(self, parameter: Any) -> tuple[int, Tensor, slice] | None:
        """Return the offset of this rank's share in a parameter, the flat partition with it, and its slice of that."""
        index, start, size = self.grad_position[self.get_param_id(parameter)]
        offset = size * dist.get_rank(parameter.ds_process_group)
        length = max(min(size, parameter.ds_numel - offset), 0)  # without the padding
        return offset, self.partitions[index], slice(start, start + length)

    def division_of(self, parameter: Any) -> tuple[int, int, int, Tensor, int]:
        """Return how ZeRO divides a parameter: the fields of `matrices.Sharded`, from `length` on."""
        index, start, size = self.grad_position[self.get_param_id(parameter)]
        return parameter.ds_numel, 0, size, self.partitions[index], start

    @contextmanager
    def filling(self, frozen: Any) -> Iterator[tuple[int, Tensor]]:
        """Yield this rank's offset in a flattened frozen parameter, and its values from there, to be written."""
        shard = frozen.ds_tensor.data
        offset = len(shard) * dist.get_rank(frozen.ds_process_group)
        yield offset, shard[: max(frozen.ds_numel - offset, 0)]

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        """Set ZeRO 3 up for passes within the block that are no part of training. Every rank must enter.

        ZeRO 3 prefetches by a trace of the training pass, which other passes must neither use nor spoil.

        Weights that fit on every rank stay once they are gathered, and are not gathered again for each token.
        """
        coordinator = self.parameter_offload.get_param_coordinator()
        grid = self._grid
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        sharded = list(self.module.parameters())
        size = sum(parameter.ds_numel * parameter.element_size() for parameter in sharded)
        lacks_room = torch.tensor(int(size > GATHERED_SHARE * grid.backend.free_memory()), device=grid.device)
        if not grid.world.max_(lacks_room):
            for parameter in sharded:
                # It is the only kind that DeepSpeed never lets go, with or without a trace.
                parameter.is_external_param = True
        yield
        for parameter in sharded:
            parameter.is_external_param = False
        self.begin_gathers()
