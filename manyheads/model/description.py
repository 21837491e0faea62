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


class Description:
    def __init__(self, config: ModelSpec, vocab_size: int) -> None:
        self.config, self.vocab_size = config, vocab_size
        self.parameter_count = cache(self._parameter_count)  # the planner asks for each many times
        self.size_of, self.flops = cache(self._size_of), cache(self._flops)

    @cached_property
    def outline(self) -> Transformer:
        """On one thread: a user's module may compute as it is built, and a pool of threads would hang forked ranks."""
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
        """By part, its parameters by their whole names."""
        return {
            part: {name: placement_of(each) for name, each in self.outline.get_submodule(part).named_parameters(part)}
            for part in self._parts_of(range(self.config.depth))
        }

    @cached_property
    def placements(self) -> dict[str, Placement]:
        return {name: each for part in self.parts.values() for name, each in part.items()}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: each.shape for name, each in self.placements.items()}

    def _size_of(self, part: str, tensor: int = 1, only_experts: bool = False) -> int:
        """On one tensor rank, but for padding."""
        counted = (each for each in self.parts[part].values() if each.is_expert or not only_experts)
        return sum(math.prod(each.shape) // (tensor if each.can_split else 1) for each in counted)

    def _parameter_count(self, layers: Sequence[int] | None = None, tensor: int = 1) -> int:
        """Of the whole model, or on one tensor rank of those that have these layers."""
        return sum(self.size_of(part, tensor) for part in self._parts_of(layers or range(self.config.depth)))

    def expert_count(self, layers: Sequence[int], tensor: int) -> int:
        """Those of the same parameters that are experts'."""
        return sum(self.size_of(part, tensor, True) for part in self._parts_of(layers))

    def embedding_sizes(self, layers: Sequence[int], tensor: int) -> dict[str, int]:
        return {part: self.size_of(part, tensor) for part in self._parts_of(layers) if "embeddings." in part}

    def _flops(self, source: float, target: float) -> list[float]:
        """Each layer's work in the forward pass of one example with these lengths. The backward pass is twice that."""
        output = 2 * target * self.config.d_model * self.outline.outputs
        return [*(layer.flops(source, target) for layer in self.outline.blocks()), output]

    def stages(self, ranks: int, virtual_stages: int = 1, boundaries: Sequence[int] | None = None) -> list[range]:
        """Each stage's layers: at the given boundaries, or else where the slowest rank is as fast as it can be."""
        if boundaries is None:
            boundaries = _balanced(self.flops(1, 1), ranks * virtual_stages) if ranks * virtual_stages > 1 else []
            boundaries = _evened(self.flops(1, 1), boundaries, ranks) if virtual_stages > 1 else boundaries
        return [range(*bounds) for bounds in pairwise([0, *boundaries, self.config.depth])]

    def tied_parameters(self, stages: Sequence[range]) -> dict[str, list[int]]:
        """Each parameter that several layers use, with the stages that hold it."""
        users = defaultdict(list)
        for stage, layers in enumerate(stages):
            for part in (part for layer in layers for part in self._parts_by_layer[layer]):
                users[part].append(stage)
        shared = ((part, name) for part in sorted(users) if users[part][1:] for name in self.parts[part])
        return {name: sorted(set(users[part])) for part, name in shared if not name.endswith(".bias")}  # the output's


_described = cache(Description)


def describe(config: ModelSpec, vocab_size: int) -> Description:
    """Return the description of this model. It is made once, however often it is asked for."""
    return _described(config, vocab_size)


def _balanced(costs: list[float], stages: int) -> list[int]:
    before = np.cumsum([0, *costs])
    load = np.where(before > before[:, None], before - before[:, None], np.inf)  # of a stage [from, to)
    slowest = load[0]
    for _ in range(stages - 1):
        slowest = np.maximum(slowest[:, None], load).min(axis=0)
    # Of the ways to be that fast, the most even.
    squares = np.where(load <= slowest[-1], load**2, np.inf)
    best, last_boundaries = squares[0], []
    for _ in range(stages - 1):
        last_boundaries.append((best[:, None] + squares).argmin(axis=0))
        best = (best[:, None] + squares).min(axis=0)
    boundaries = [len(costs)]
    for last in reversed(last_boundaries):
        boundaries.insert(0, int(last[boundaries[0]]))
    return boundaries[:-1]


def _evened(costs: list[float], boundaries: list[int], ranks: int) -> list[int]:
    """Even stages may still add up unevenly on a rank that has several. So move boundaries while that helps."""
    before = np.cumsum([0, *costs]) / sum(costs)

    def unevenness(moved: np.ndarray) -> float:
        loads = np.diff(before[[0, *moved, len(costs)]])
        return np.square(loads.reshape(-1, ranks).sum(axis=0)).sum() if loads.min() > 0 else np.inf

    best, moves = np.array(boundaries), np.eye(len(boundaries), dtype=int)
    while unevenness(better := min([*best + moves, *best - moves], key=unevenness)) < unevenness(best) * (1 - 1e-9):
        best = better
    return best.tolist()
