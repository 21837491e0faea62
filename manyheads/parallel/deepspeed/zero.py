"""ZeRO 1 and 2 in every precision, with one bucket for each of the optimizer's parameter groups.

DeepSpeed flattens each group, partitions it and keeps its fp32 copy and the loss scale. Its own reduction is replaced:
it all-reduces, after the backward pass under ZeRO 1 and with a wait for the device under ZeRO 2.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.backends.arrays import to_device
from manyheads.parallel.buckets import Bucket, Reducer, ShardedBucket
from manyheads.parallel.checksums import Copies
from manyheads.parallel.deepspeed.library import deepspeed
from manyheads.parallel.gathers import FlatWeights, Gathers
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import ALONE
from manyheads.parallel.parameters import placement_of


class BucketedZero(deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer):
    """DeepSpeed's optimizer for ZeRO 1 and 2, with our reduction, update and gathers.

    Each group says whether another rank has its gradient too (`is_copy`), which ranks divide it (`shards`), which ranks
    of the pipeline share it (`tied`), and which of this rank's stages use it (`virtual_stages`).
    """

    def __init__(self, grid: Grid, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, has_moe_layers=True, **options)
        self._grid = grid
        self.partitions = self.single_partition_of_fp32_groups
        groups = self.optimizer.param_groups
        self.groups = groups
        self._shards = [group["shards"].shard(flat) for group, flat in zip(groups, self.bit16_groups_flat, strict=True)]
        self.param_buffer_of_bit16_for_cpu_offload_groups = None
        self.temp_grad_buffer_for_gpu_offload = None
        buckets: list[Bucket] = []
        for group, parameters, flat, master, shard in zip(
            groups, self.bit16_groups, self.bit16_groups_flat, self.partitions, self._shards, strict=True
        ):
            if (master.dtype, master.device) == (shard.dtype, shard.device):
                master.data = shard  # fp32 needs no second copy
            if self.partition_gradients:
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
                buckets.append(ShardedBucket(parameters, flat, group["shards"], master.grad))
            else:
                buckets.append(Bucket(parameters, flat, group["shards"], len(group["virtual_stages"])))
            buckets[-1].virtual_stages = group["virtual_stages"]
        self._link_all_hp_params()
        self._group_of = {parameter: index for index, group in enumerate(self.bit16_groups) for parameter in group}
        self.reducer = Reducer(buckets, grid.backend)
        weights = [
            FlatWeights(parameters, flat, group["shards"])
            for parameters, flat, group in zip(self.bit16_groups, self.bit16_groups_flat, groups, strict=True)
        ]
        self._gathers = Gathers(weights[::-1], grid.backend)  # the groups are in the order of the backward pass

    def overlap_gathers(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        """Have each of the model's layers wait for its own weights, so that the gathers overlap the forward pass."""
        self._gathers.hook(model, layers)

    def _configure_moe_settings(self) -> None:
        """Tell DeepSpeed which ranks divide each parameter group.

        Experts are divided between fewer ranks than other weights are.
        """
        for index, group in enumerate(self.optimizer.param_groups):
            self.real_dp_process_group[index] = group["handle"]
            self.partition_count[index] = group["shards"].size

    def _not_needed(self) -> None:
        """Do nothing, in place of methods that serve DeepSpeed's reduction. Their work grows with the ranks."""

    create_gradient_handling_hooks = _not_needed
    initialize_gradient_partitioning_data_structures = _not_needed
    reset_partition_gradient_structures = _not_needed

    def start_step(self, passes: int) -> None:
        """Prepare the buckets for a step with this many backward passes."""
        self.reducer.start_step(passes)

    def overlapping_partition_gradients_reduce_epilogue(self) -> None:
        """Finish reducing the gradients. DeepSpeed calls this after a backward pass under ZeRO 2."""
        self.reducer.flush()

    def reduce_gradients(self, pipeline_parallel: bool = False) -> None:
        """Finish reducing the gradients. DeepSpeed calls this after a step's last backward pass under ZeRO 1."""
        self.reducer.flush()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the partitions' gradients after a step. The parameters have none: the buckets took them."""
        if not self.cpu_offload:  # or the host's pinned memory would be made again
            for master in self.partitions:
                master.grad = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        """Give each partition its reduced gradient, summed over the stages that share it, then clip and update."""
        grid = self._grid
        groups = self.optimizer.param_groups
        self.reducer.end_passes()
        self.finish_gathers()  # a pass need not have used every weight
        for master, bucket, group in zip(self.partitions, self.reducer.buckets, groups, strict=True):
            gradient = group["tied"].sum_(bucket.reduced())
            if gradient.device == master.device:
                master.grad = gradient
            else:
                master.grad.copy_(gradient, non_blocking=True)
        if self.cpu_offload:
            grid.backend.synchronize()

        clip_and_update(self, grid)

    @torch.no_grad()
    def begin_gathers(self) -> None:
        """Round this rank's updated weights to the working type, and begin to send them to the other data ranks."""
        self.finish_gathers()
        if self._shards[0].untyped_storage() is not self.partitions[0].untyped_storage():  # fp32 has one copy
            torch._foreach_copy_(self._shards, self.partitions, non_blocking=True)
        self._gathers.begin()
        if self.cpu_offload:  # the host's weights may be written next, and are still being read
            self._grid.backend.synchronize()

    def finish_gathers(self) -> None:
        """Wait until the updated weights have arrived from the other data ranks."""
        self._gathers.finish()

    def note_own_gradients(self, squares: list[Tensor] | None) -> None:
        """Have the squared norms of this rank's gradients be added to a list before they are reduced, or to none."""
        for bucket in self.reducer.buckets:
            bucket.own_squares = squares

    def unshared_working_copies(self) -> list[Tensor]:
        """Return the weights in the working type that no other rank has, and that are not the fp32 weights too."""
        triples = zip(self._shards, self.partitions, self.groups, strict=True)
        return [
            shard
            for shard, master, group in triples
            if group["shards"].size == 1 and shard.untyped_storage() is not master.untyped_storage()
        ]

    def copies(self) -> list[Copies]:
        """Return the weights in the working type that the data ranks have gathered from one another."""
        by_members: dict[tuple, Copies] = {}
        for group, flat, shard in zip(self.groups, self.bit16_groups_flat, self._shards, strict=True):
            if group["shards"].size > 1:
                copies = by_members.setdefault(group["shards"].members, Copies(group["shards"], [], []))
                copies.tensors.append(flat)
                copies.own_shards.append(shard)
        return list(by_members.values())

    def locate(self, parameter: Any) -> tuple[int, Tensor, slice] | None:
        """Return the offset of this rank's share in a parameter, the flat partition with it, and its slice of that.

        Return None if this rank has none of the parameter.
        """
        if (mapping := parameter._hp_mapping) is None:
            return None
        start = mapping.hp_fragment_address.start
        size = mapping.hp_fragment_address.numel
        return mapping.lp_fragment_address.start, self.partitions[mapping.param_group_index], slice(start, start + size)

    def division_of(self, parameter: Any) -> tuple[int, int, int, Tensor, int]:
        """Return how ZeRO divides a parameter: the fields of `matrices.Sharded`, from `length` on."""
        partition = self.partitions[self._group_of[parameter]]
        place = self.locate(parameter)
        start = place[2].start if place else 0
        return parameter.numel(), parameter.storage_offset(), len(partition), partition, start

    @contextmanager
    def filling(self, frozen: Any) -> Iterator[tuple[int, Tensor]]:
        """Yield an offset in a flattened frozen parameter and the values from there, for the block to write.

        The ranks write a share each, and then gather the others'. If the shares would be unequal, each writes it all.
        """
        flat = frozen.data.view(-1)
        group = self._grid.shards_of(placement_of(frozen).is_expert)
        if len(flat) % group.size:
            group = ALONE
        yield group.rank * len(flat) // group.size, group.shard(flat)
        group.all_gather_(flat)()

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        """Make the weights ready for passes within the block that are no part of training."""
        self.finish_gathers()
        yield


def clip_and_update(zero: Any, grid: Grid) -> None:
    """Unscale and clip the gradients, update the weights, and begin to gather them. On an overflow, update nothing.

    It serves every ZeRO stage, once each partition has its whole gradient. It also sets the gradient's norm and the
    next loss scale.
    """
    gradients = [partition.grad for partition in zero.partitions]
    divisor = zero.loss_scale
    squares = grid.backend.square_norms(gradients)
    # A copy is multiplied by zero, so that an overflow in it is still seen.
    counts = to_device(np.array([0 if group["is_copy"] else 1 for group in zero.groups], np.float32), squares.device)
    total = grid.world.sum_(squares.dot(counts).to(grid.device))
    norm = total.sqrt().item() / divisor
    zero._global_grad_norm = norm
    zero.overflow = not math.isfinite(norm)
    zero._update_scale(zero.overflow)
    if zero.overflow:
        return
    if zero.clip_grad:
        divisor *= max((norm + 1e-6) / zero.clip_grad, 1)
    if divisor != 1:
        torch._foreach_mul_(gradients, 1 / divisor)
    zero.optimizer.step()
    zero.begin_gathers()
