"""A model's size, work and pipeline stages, read off its own modules. They are built without memory for this."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from itertools import chain, pairwise

import numpy as np
import torch

from manyheads.config.resolved import ModelSpec
from manyheads.model.structure import parts_of_layer
from manyheads.model.transformer import Transformer
from manyheads.parallel.parameters import Placement, placement_of

_NOTABLE_GROWTH = 0.5


class Description:
    """What can be known of a model without running it: its parameters, its work, and how to divide it into stages."""

    def __init__(self, config: ModelSpec, vocab_size: int) -> None:
        self.config = config
        self.vocab_size = vocab_size
        self.parameter_count = cache(self._parameter_count)  # the planner asks for each many times
        self.size_of = cache(self._size_of)
        self.flops = cache(self._flops)

    @cached_property
    def outline(self) -> Transformer:
        """The whole model, with no memory for its parameters.

        It is built on one thread: a user's module may compute as it is built, and a pool of threads would hang forked
        ranks.
        """
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            return Transformer(self.config, self.vocab_size)

    @cached_property
    def _parts_by_layer(self) -> list[list[str]]:
        return [parts_of_layer(self.config, layer) for layer in range(self.config.depth)]

    def _parts_of(self, layers: Sequence[int]) -> list[str]:
        """Return the parts that these layers use, each once. The planner asks this of thousands of stages."""
        return list(dict.fromkeys(chain.from_iterable(self._parts_by_layer[layer] for layer in layers)))

    @cached_property
    def parts(self) -> dict[str, dict[str, Placement]]:
        """For each of the model's parts, the placements of its parameters by their whole names."""
        parts = {}
        for part in self._parts_of(range(self.config.depth)):
            parameters = self.outline.get_submodule(part).named_parameters(part)
            parts[part] = {name: placement_of(parameter) for name, parameter in parameters}
        return parts

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """The placement of every parameter, by its name."""
        return {name: placement for part in self.parts.values() for name, placement in part.items()}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole shape of every parameter, by its name."""
        return {name: placement.shape for name, placement in self.placements.items()}

    def _size_of(self, part: str, tensor: int = 1, only_experts: bool = False) -> int:
        """Return how many parameters of a part each of `tensor` tensor ranks holds, without padding."""
        return sum(
            math.prod(placement.shape) // (tensor if placement.can_split else 1)
            for placement in self.parts[part].values()
            if placement.is_expert or not only_experts
        )

    def _parameter_count(self, layers: Sequence[int] | None = None, tensor: int = 1) -> int:
        """Return how many parameters these layers, or by default all, have on each of `tensor` tensor ranks."""
        return sum(self.size_of(part, tensor) for part in self._parts_of(layers or range(self.config.depth)))

    def expert_count(self, layers: Sequence[int], tensor: int) -> int:
        """Return how many of the parameters that `parameter_count` counts for these layers are experts'."""
        return sum(self.size_of(part, tensor, True) for part in self._parts_of(layers))

    def embedding_sizes(self, layers: Sequence[int], tensor: int) -> dict[str, int]:
        """Return the count of parameters, on one tensor rank, of each vocabulary matrix that these layers use."""
        return {part: self.size_of(part, tensor) for part in self._parts_of(layers) if "embeddings." in part}

    def _flops(self, source: float, target: float) -> list[float]:
        """Return each layer's FLOPs in the forward pass of one example with these lengths.

        The output projection's come last. The backward pass takes twice as many.
        """
        output = 2 * target * self.config.d_model * self.outline.outputs
        read = source + target if self.config.is_prompted else target
        return [*(layer.flops(source, read) for layer in self.outline.blocks()), output]

    def growth_of_work(self, longest: int) -> float:
        """Return by what share a token's work grows for each further token of its example, as attention's does.

        It is 0 if even an example of the `longest` length would not make much of a difference.
        """
        growth = sum(self.flops(longest, longest)) / longest / sum(self.flops(1, 1)) - 1
        return growth / longest if growth > _NOTABLE_GROWTH else 0.0

    def stages(self, ranks: int, virtual_stages: int = 1, boundaries: Sequence[int] | None = None) -> list[range]:
        """Return each stage's layers: at the given boundaries, or else so that the slowest rank is fastest."""
        if boundaries is None:
            count = ranks * virtual_stages
            boundaries = _balanced(self.flops(1, 1), count) if count > 1 else []
            if virtual_stages > 1:
                boundaries = _evened(self.flops(1, 1), boundaries, ranks)
        return [range(*bounds) for bounds in pairwise([0, *boundaries, self.config.depth])]

    def tied_parameters(self, stages: Sequence[range]) -> dict[str, list[int]]:
        """Return the name of each parameter that several layers use, with the stages that hold it."""
        users = defaultdict(list)
        for stage, layers in enumerate(stages):
            for layer in layers:
                for part in self._parts_by_layer[layer]:
                    users[part].append(stage)

        tied = {}
        for part in sorted(users):
            if len(users[part]) > 1:
                for name in self.parts[part]:
                    if not name.endswith(".bias"):  # only the output uses a vocabulary matrix's bias
                        tied[name] = sorted(set(users[part]))
        return tied


_described = cache(Description)


def describe(config: ModelSpec, vocab_size: int) -> Description:
    """Return the description of this model. It is made once, however often it is asked for."""
    return _described(config, vocab_size)


def _balanced(costs: list[float], stages: int) -> list[int]:
    """Return the boundaries that divide layers of these costs into stages, with the slowest as fast as it can be."""
    before = np.cumsum([0, *costs])
    load = np.where(before > before[:, None], before - before[:, None], np.inf)  # of a stage [from, to)
    slowest = load[0]
    for _ in range(stages - 1):
        slowest = np.maximum(slowest[:, None], load).min(axis=0)
    # Of the ways to be that fast, the most even.
    squares = np.where(load <= slowest[-1], load**2, np.inf)
    best = squares[0]
    last_boundaries = []
    for _ in range(stages - 1):
        last_boundaries.append((best[:, None] + squares).argmin(axis=0))
        best = (best[:, None] + squares).min(axis=0)
    boundaries = [len(costs)]
    for last in reversed(last_boundaries):
        boundaries.insert(0, int(last[boundaries[0]]))
    return boundaries[:-1]


def _evened(costs: list[float], boundaries: list[int], ranks: int) -> list[int]:
    """Return the boundaries, moved a layer at a time for as long as that makes the ranks' loads more even.

    Even stages may still add up unevenly on a rank that has several.
    """
    before = np.cumsum([0, *costs]) / sum(costs)

    def unevenness(moved: np.ndarray) -> float:
        loads = np.diff(before[[0, *moved, len(costs)]])
        return np.square(loads.reshape(-1, ranks).sum(axis=0)).sum() if loads.min() > 0 else np.inf

    best = np.array(boundaries)
    moves = np.eye(len(boundaries), dtype=int)
    while True:
        neighbour = min([*(best + moves), *(best - moves)], key=unevenness)
        is_better = unevenness(neighbour) < unevenness(best) * (1 - 1e-9)
        if not is_better:
            return best.tolist()
        best = neighbour
