"""The ranks of a job as a mesh with named axes. This is the one place that says how they are numbered and grouped."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The ranks that divide the tokens of one example share gradients without having other examples.
EXAMPLE_AXES = ("replica", "shard", "expert")  # ranks that differ on these train on other examples
GRADIENT_AXES = (*EXAMPLE_AXES, "context")  # ranks that differ only on these sum their gradients


class Mesh(NamedTuple):
    """The size of each axis. The last varies fastest, so a tensor group's ranks are neighbours and share a node."""

    pipeline: int = 1  # each has other layers
    replica: int = 1  # each has a whole copy of what ZeRO divides
    shard: int = 1  # ZeRO divides all the weights along this axis
    expert: int = 1  # each has other experts, and ZeRO divides the other weights along this axis too
    context: int = 1  # each has other tokens of the same examples
    tensor: int = 1  # each has a part of every layer, and other experts

    @classmethod
    def of(cls, tensor: int, pipeline: int, data: int, expert: int = 1, shard_group: int | None = None) -> "Mesh":
        """Return the mesh by which the weights are divided. `data` counts all the ranks that share gradients."""
        sharing = shard_group or data
        return cls(pipeline, data // sharing, sharing // expert, expert, tensor=tensor)

    def by_tokens(self, context: int) -> "Mesh":
        """Return the mesh by which the same ranks divide a step's tokens.

        It is independent of how they divide the weights, so ZeRO and experts may span the context ranks too.
        """
        return Mesh(self.pipeline, self.size_along(GRADIENT_AXES) // context, context=context, tensor=self.tensor)

    def size_along(self, axes: Sequence[str]) -> int:
        """Return the count of ranks in a group along these axes."""
        return math.prod(getattr(self, axis) for axis in axes)

    def partition(self, axes: Sequence[str]) -> list[list[int]]:
        """Divide all the ranks into the groups whose members differ only on these axes."""
        places = sorted(map(self._fields.index, axes))
        ranks = np.arange(math.prod(self)).reshape(self)
        axes_last = np.moveaxis(ranks, places, range(-len(places), 0))
        return axes_last.reshape(-1, self.size_along(axes)).tolist()
