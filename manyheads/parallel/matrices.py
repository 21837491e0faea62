"""Optimizers that need whole matrices, under ZeRO and a tensor split.

Each matrix has an owner, which keeps its state and turns its gradient into a direction. One that lies on a single rank
stays there. The others are dealt out in rounds, one to each rank, so that all work at once and none holds two.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group
from manyheads.parallel.parameters import Placement
from manyheads.parallel.watchdog import beat


class Sharded(NamedTuple):
    """A parameter, as ZeRO has divided this tensor rank's part of it."""

    name: str
    placement: Placement
    length: int  # of that part
    offset: int  # of that part, in what is cut into shares
    share: int  # the length of each data rank's
    partition: Tensor  # the flat tensor with this rank's share
    start: int  # of what this rank has of the parameter, in that


@dataclass
class WholeMatrix:
    parameter: Sharded
    name: str  # an expert's has its number
    start: int  # in the whole parameter, flattened
    shape: tuple[int, int]
    own: slice = field(init=False)  # what this rank has of it, in the partition
    state: dict[str, Tensor] = field(default_factory=dict)  # on its owner

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def gradient(self) -> Tensor:
        """This rank's part."""
        return self.parameter.partition.grad[self.own]  # type: ignore[index]


class _Round(NamedTuple):
    group: Group
    matrices: list[WholeMatrix]  # by owner. The last members may have none
    received: list[int]  # from each member, of this rank's matrix
    order: list[int]  # of the members that have some of that, by where their parts lie in it


class WholeMatrices:
    def __init__(self, parameters: Iterable[Sharded], optimizer: Any, grid: Grid) -> None:
        self._optimizer, self._device = optimizer, grid.device
        self._local: list[WholeMatrix] = []
        self._rounds: list[_Round] = []
        spread: dict[Group, list[tuple[WholeMatrix, np.ndarray]]] = defaultdict(list)
        for parameter in parameters:
            placement = parameter.placement
            is_cut = placement.is_split and not placement.is_expert
            group = grid.split_shards if is_cut else grid.shards_of(placement.is_expert)
            tensor_ranks = grid.tensor.size if is_cut else 1
            held = _held(parameter, group.size // tensor_ranks, tensor_ranks)
            for matrix in _matrices(parameter):
                bounds = held.clip(matrix.start, matrix.start + matrix.size)
                first, last = (bounds[group.rank] - held[group.rank, 0] + parameter.start).tolist()
                matrix.own = slice(first, last) if last > first else slice(0)
                if np.count_nonzero(np.diff(bounds)) > 1:
                    spread[group].append((matrix, bounds))
                elif last > first:
                    self._local.append(matrix)
        for group in dict.fromkeys([grid.split_shards, grid.shards, grid.expert_shards]):  # one order on every rank
            self._rounds += _rounds(group, spread[group])
        for matrix in self.owned():
            shapes, beside = optimizer.matrix_state(*matrix.shape), matrix.parameter.partition
            matrix.state = {key: beside.new_zeros(shape) for key, shape in shapes.items()}

    def owned(self) -> Iterator[WholeMatrix]:
        yield from self._local
        yield from (own for each in self._rounds for own in each.matrices[each.group.rank :][:1])

    def turn_gradients_into_directions(self, count: int) -> None:
        def direction(matrix: WholeMatrix, gradient: Tensor) -> Tensor:
            state = {key: values.to(self._device) for key, values in matrix.state.items()}  # it may be offloaded
            result = self._optimizer.direction(gradient.to(self._device).view(matrix.shape), state, count)
            for key, values in state.items():
                matrix.state[key].copy_(values)
            beat()
            return result.flatten()

        for matrix in self._local:
            matrix.gradient.copy_(direction(matrix, matrix.gradient))
        for each in self._rounds:
            self._on_owners(each, direction)

    def _on_owners(self, this: _Round, work: Callable[[WholeMatrix, Tensor], Tensor]) -> None:
        group, parts = this.group, [matrix.gradient for matrix in this.matrices]
        sent = [*map(len, parts), *[0] * (group.size - len(parts))]
        flat = group.all_to_all(torch.cat(parts).to(self._device), sent, this.received)
        if this.order:
            by_member = flat.split(this.received)
            pieces = [by_member[member] for member in this.order]
            _scatter(work(this.matrices[group.rank], torch.cat(pieces)), pieces)
        _scatter(group.all_to_all(flat, this.received, sent), parts)


def _held(parameter: Sharded, data_ranks: int, tensor_ranks: int) -> np.ndarray:
    """[members, 2]: where each one's range of the whole parameter starts and stops. Tensor ranks are neighbours."""
    cuts = (np.arange(data_ranks + 1) * parameter.share - parameter.offset).clip(0, parameter.length)
    starts = np.arange(tensor_ranks) * parameter.length if tensor_ranks > 1 else np.array([parameter.placement.start])
    return (np.stack([cuts[:-1], cuts[1:]], 1)[:, None] + starts[:, None]).reshape(-1, 2)


def _matrices(parameter: Sharded) -> Iterator[WholeMatrix]:
    """Of experts, those of this rank's part."""
    placement, (_, rows, columns) = parameter.placement, parameter.placement.matrices
    if not placement.is_expert:
        yield WholeMatrix(parameter, parameter.name, 0, (rows, columns))
        return
    for start in range(placement.start, placement.start + parameter.length, rows * columns):
        yield WholeMatrix(parameter, f"{parameter.name}.{start // (rows * columns)}", start, (rows, columns))


def _rounds(group: Group, spread: list[tuple[WholeMatrix, np.ndarray]]) -> Iterator[_Round]:
    """Matrices of like size go together, so that no rank waits long for another."""
    spread = sorted(spread, key=lambda entry: -entry[0].size)
    for first in range(0, len(spread), group.size):
        matrices, bounds = zip(*spread[first : first + group.size], strict=True)
        starts, stops = (bounds[group.rank] if group.rank < len(bounds) else np.zeros_like(bounds[0])).T
        order = [member for member in starts.argsort(kind="stable").tolist() if stops[member] > starts[member]]
        yield _Round(group, list(matrices), (stops - starts).tolist(), order)


def _scatter(flat: Tensor, parts: list[Tensor]) -> None:
    for part, values in zip(parts, flat.split([len(part) for part in parts]), strict=True):
        part.copy_(values)
