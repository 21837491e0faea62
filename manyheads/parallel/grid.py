"""One rank's groups along the axes of the mesh, and its device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.distributed as dist

from manyheads.backends.generic import GENERIC, Backend
from manyheads.parallel.group import ALONE, Group
from manyheads.parallel.mesh import EXAMPLE_AXES, GRADIENT_AXES, Mesh


@dataclass(frozen=True)
class Grid:
    """This rank's groups. The default is one process on the CPU, and needs no `torch.distributed`."""

    backend: Backend = GENERIC
    world: Group = ALONE
    tensor: Group = ALONE
    pipeline: Group = ALONE
    data: Group = ALONE  # the ranks that have this one's part of the model, and other examples
    context: Group = ALONE  # the ranks that have this one's part of the model, and other tokens of its examples
    gradients: Group = ALONE  # the ranks that sum their gradients with this one's
    # Parts of the above. Tensor ranks hold different experts too, and no expert is cut up.
    experts: Group = ALONE  # holds each of a layer's experts once
    shards: Group = ALONE  # the ranks between which ZeRO divides a weight
    expert_shards: Group = ALONE  # those of them that have the same experts
    split_shards: Group = ALONE  # `shards` of every tensor rank: all that have a part of a split weight
    replicas: Group = ALONE  # the ranks that have the same shards
    mesh: Mesh = field(default_factory=Mesh)

    @classmethod
    def form(cls, backend: Backend, tensor: int, pipeline: int) -> Self:
        """Form the groups of a job whose other ranks hold copies of the model. Every rank must call this."""
        mesh = Mesh.of(tensor, pipeline, dist.get_world_size() // (tensor * pipeline))
        grid = cls(backend, Group.of_all(), mesh=mesh)
        stages = grid._group(["pipeline"])
        data = grid._group(EXAMPLE_AXES)
        split = grid._group(["tensor"])
        return replace(
            grid,
            tensor=split,
            pipeline=stages,
            data=data,
            gradients=grid._group(GRADIENT_AXES, or_else=[data]),
            experts=split,
            shards=data,
            expert_shards=data,
        )

    def divided(self, expert: int, shard_group: int | None, context: int = 1) -> Self:
        """Form the groups for hybrid sharding and for expert and context parallelism. Every rank must call this."""
        grid = replace(self, mesh=Mesh.of(self.tensor.size, self.pipeline.size, self.data.size, expert, shard_group))
        by_tokens = replace(grid, mesh=grid.mesh.by_tokens(context))
        shards = grid._group(["shard", "expert"], or_else=[self.gradients])
        return replace(
            grid,
            data=by_tokens._group(EXAMPLE_AXES, or_else=[self.gradients]),
            context=by_tokens._group(["context"], or_else=[self.gradients]),
            shards=shards,
            split_shards=grid._group(["shard", "expert", "tensor"], or_else=[shards, self.tensor]),
            experts=grid._group(["expert", "tensor"], or_else=[self.tensor]),
            expert_shards=grid._group(["shard"], or_else=[shards]),
            replicas=grid._group(["replica"]),
        )

    def _group(self, axes: Sequence[str], or_else: Sequence[Group] = ()) -> Group:
        """Return this rank's group along these axes.

        Each of `or_else` contains that group or lies within it. One of the same size is therefore the same ranks, and
        serves in its place, which saves a communicator.
        """
        for group in or_else:
            if group.size == self.mesh.size_along(axes):
                return group
        return Group.among(self.mesh.partition(axes), self.backend)

    def shards_of(self, is_expert: bool) -> Group:
        """Return the ranks between which ZeRO divides an expert's weights, or any other's."""
        return self.expert_shards if is_expert else self.shards

    def on_the_host(self) -> Group:
        """Form a new group of all ranks, for Python's values. Each thread that exchanges needs one of its own."""
        return Group.among([self.world.members], GENERIC, "gloo")

    def neighbours_on_the_host(self, size: int) -> Group:
        """Form a new group for Python's values, of `size` data ranks in a row. Every rank must call this."""
        partition = self.mesh.by_tokens(self.context.size).partition(EXAMPLE_AXES)
        runs = [ranks[start : start + size] for ranks in partition for start in range(0, len(ranks), size)]
        return Group.among(runs, GENERIC, "gloo")

    @property
    def with_whole_examples(self) -> Self:
        """The grid for work without gradients, in which the context ranks take examples of their own."""
        return replace(self, data=self.gradients, context=ALONE)

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return self.backend.device

    @property
    def is_main(self) -> bool:
        """Whether this is the first rank of the job."""
        return self.world.rank == 0
