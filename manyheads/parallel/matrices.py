"""Optimizers that need whole matrices, under ZeRO and a tensor split.

Each matrix has an owner, which keeps its state and turns its gradient into a direction. One that lies on a single rank
stays there. The others are dealt out in rounds, one to each rank, so that all work at once and none holds two.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.parallel.contracts import WholeMatrixOptimizer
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
    """One matrix that the optimizer takes whole: a parameter, or one expert's part of one."""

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
        """This rank's part of the matrix's gradient, as a flat view."""
        return self.parameter.partition.grad[self.own]  # type: ignore[index]


class _Round(NamedTuple):
    """Matrices that are updated at the same time, each on another member of a group."""

    group: Group
    matrices: list[WholeMatrix]  # by owner. The last members may have none
    received: list[int]  # from each member, of this rank's matrix
    order: list[int]  # of the members that have some of that, by where their parts lie in it


class WholeMatrices:
    """All the matrices that the optimizer takes whole, with the plan of which rank updates each."""

    def __init__(self, parameters: Iterable[Sharded], optimizer: WholeMatrixOptimizer, grid: Grid) -> None:
        self._optimizer = optimizer
        self._device = grid.device
        self._local: list[WholeMatrix] = []
        self._rounds: list[_Round] = []
        # The matrices that lie on several ranks of a group, each with the range that every member has of it.
        divided: dict[Group, list[tuple[WholeMatrix, np.ndarray]]] = defaultdict(list)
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
                    divided[group].append((matrix, bounds))
                elif last > first:
                    self._local.append(matrix)
        for group in dict.fromkeys([grid.split_shards, grid.shards, grid.expert_shards]):  # one order on every rank
            self._rounds += _rounds(group, divided[group])
        for matrix in self.owned():
            shapes = optimizer.matrix_state(*matrix.shape)
            partition = matrix.parameter.partition
            matrix.state = {key: partition.new_zeros(shape) for key, shape in shapes.items()}

    def owned(self) -> Iterator[WholeMatrix]:
        """Yield the matrices whose state this rank keeps."""
        yield from self._local
        for round_ in self._rounds:
            if round_.group.rank < len(round_.matrices):
                yield round_.matrices[round_.group.rank]

    def turn_gradients_into_directions(self, count: int) -> None:
        """Overwrite each matrix's gradient with the optimizer's direction for update number `count`.

        Every rank must call this.
        """

        def direction(matrix: WholeMatrix, gradient: Tensor) -> Tensor:
            state = {key: values.to(self._device) for key, values in matrix.state.items()}  # it may be offloaded
            result = self._optimizer.direction(gradient.to(self._device).view(matrix.shape), state, count)
            for key, values in state.items():
                matrix.state[key].copy_(values)
            beat()
            return result.flatten()

        for matrix in self._local:
            matrix.gradient.copy_(direction(matrix, matrix.gradient))
        for round_ in self._rounds:
            self._on_owners(round_, direction)

    def _on_owners(self, round_: _Round, work: Callable[[WholeMatrix, Tensor], Tensor]) -> None:
        """Send each gradient of a round to its owner, apply `work` to it there, and put the result in its place."""
        group = round_.group
        parts = [matrix.gradient for matrix in round_.matrices]
        sent = [len(part) for part in parts] + [0] * (group.size - len(parts))
        flat = group.all_to_all(torch.cat(parts).to(self._device), sent, round_.received)
        if round_.order:
            by_member = flat.split(round_.received)
            pieces = [by_member[member] for member in round_.order]
            _scatter(work(round_.matrices[group.rank], torch.cat(pieces)), pieces)
        _scatter(group.all_to_all(flat, round_.received, sent), parts)


def _held(parameter: Sharded, data_ranks: int, tensor_ranks: int) -> np.ndarray:
    """Return where each member's range of the whole parameter starts and stops, as [members, 2].

    Tensor ranks are neighbours among the members.
    """
    cuts = (np.arange(data_ranks + 1) * parameter.share - parameter.offset).clip(0, parameter.length)
    starts = np.arange(tensor_ranks) * parameter.length if tensor_ranks > 1 else np.array([parameter.placement.start])
    shares = np.stack([cuts[:-1], cuts[1:]], 1)  # [data ranks, 2], within a tensor rank's part
    return (shares[:, None] + starts[:, None]).reshape(-1, 2)


def _matrices(parameter: Sharded) -> Iterator[WholeMatrix]:
    """Yield the parameter as one matrix, or if it holds experts, the matrix of each in this tensor rank's part."""
    placement = parameter.placement
    _, rows, columns = placement.matrices
    if not placement.is_expert:
        yield WholeMatrix(parameter, parameter.name, 0, (rows, columns))
        return
    for start in range(placement.start, placement.start + parameter.length, rows * columns):
        yield WholeMatrix(parameter, f"{parameter.name}.{start // (rows * columns)}", start, (rows, columns))


def _rounds(group: Group, divided: list[tuple[WholeMatrix, np.ndarray]]) -> Iterator[_Round]:
    """Deal the matrices that lie on several ranks out into rounds, of one for each member of the group.

    Matrices of like size go together, so that no rank waits long for another.
    """
    divided = sorted(divided, key=lambda entry: -entry[0].size)
    for first in range(0, len(divided), group.size):
        matrices, bounds = zip(*divided[first : first + group.size], strict=True)
        own_bounds = bounds[group.rank] if group.rank < len(bounds) else np.zeros_like(bounds[0])
        starts, stops = own_bounds.T
        order = [member for member in starts.argsort(kind="stable").tolist() if stops[member] > starts[member]]
        yield _Round(group, list(matrices), (stops - starts).tolist(), order)


def _scatter(flat: Tensor, parts: list[Tensor]) -> None:
    """Copy consecutive pieces of `flat` into the parts."""
    for part, values in zip(parts, flat.split([len(part) for part in parts]), strict=True):
        part.copy_(values)
