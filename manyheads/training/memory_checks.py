"""Finding bits that have flipped in a rank's weights or in its optimizer's state.

What only this rank holds is summed after one update, and again before the next. What replicas hold is compared.
"""

from collections import defaultdict
from statistics import multimode
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.errors import NodeFault
from manyheads.parallel.checksums import checksum
from manyheads.training.supervision import node_name
from manyheads.training.trainer import Trainer

# Checksums meet in a sum of fp32 values, which is exact for their remainders. No power of two divides by either.
_PRIMES = (59, 61)


class _Sums(NamedTuple):
    """One rank's checksums of some `Copies`."""

    key: tuple[int, int]  # which the members of the group have in common
    whole: int
    own_shards: int | None
    bits: int


class MemoryChecks:
    """The checks of one rank's memory. None of its methods waits for the device, until a fault is to be named."""

    def __init__(self, trainer: Trainer) -> None:
        self._engine = trainer.engine
        self._grid = trainer.grid
        self._copies = trainer.engine.state.copies()
        self._primes = torch.tensor(_PRIMES, device=trainer.grid.device)
        self._sealed = self._own_state()
        self._own_shards: list[Tensor] = []
        self._wholes: list[Tensor] = []
        self._has_changed = torch.zeros((), dtype=torch.bool, device=trainer.grid.device)

    def _own_state(self) -> Tensor:
        matrices = (values for _, values, _ in self._engine.matrix_states())
        return checksum([*self._engine.state.unshared(), *matrices], self._grid.device)

    def seal(self) -> None:
        """Note the state as it is now. It must be the same when `inspect` is next called."""
        self._sealed = self._own_state()
        self._own_shards = [checksum(copies.own_shards, self._grid.device) for copies in self._copies]

    def inspect(self) -> None:
        """Take the checksums again. Call it before the weights are updated."""
        self._engine.state.finish_gathers()
        self._has_changed = self._own_state() != self._sealed
        self._wholes = [checksum(copies.tensors, self._grid.device) for copies in self._copies]

    def votes(self) -> Tensor:
        """Return some numbers whose sums over all ranks are 0, unless the last inspection found something."""
        differences = torch.zeros_like(self._primes)
        for copies, whole in zip(self._copies, self._wholes, strict=True):
            differences += whole % self._primes * (-1 if copies.group.rank else copies.group.size - 1)
        return torch.cat([self._has_changed[None], differences]).float()

    def fault(self, step: int) -> NodeFault:
        """Return the fault that the votes have shown, with the nodes to blame. Every rank must call this."""
        sums = [
            _Sums(
                (copies.group.members[0], place),
                int(whole),
                int(own) if copies.own_shards else None,
                8 * copies.tensors[0].element_size(),
            )
            for place, (copies, whole, own) in enumerate(zip(self._copies, self._wholes, self._own_shards, strict=True))
        ]
        nodes, changed, by_rank = zip(
            *self._grid.world.gather((node_name(), bool(self._has_changed), sums)), strict=True
        )
        ranks = [rank for rank, has_changed in enumerate(changed) if has_changed] or _odd_ones(by_rank)
        places = ", ".join(f"rank {rank} on node {nodes[rank]}" for rank in ranks[:4])
        return NodeFault(
            f"the weights or the optimizer's state changed by themselves on {places}, by step {step}: suspect its "
            "memory. Nothing of that was saved",
            ranks,
            is_certain=len({nodes[rank] for rank in ranks}) == 1,
        )


def _odd_ones(by_rank: tuple[list[_Sums], ...]) -> list[int]:
    """Return the ranks whose copies are not what the members' shards add up to, or else not what most of them have."""
    groups: dict[tuple, dict[int, _Sums]] = defaultdict(dict)
    for rank, of_rank in enumerate(by_rank):
        for sums in of_rank:
            groups[sums.key][rank] = sums
    odd = set()
    for members in groups.values():
        first = next(iter(members.values()))
        if first.own_shards is None:
            right, *as_common = multimode(sums.whole for sums in members.values())
            odd |= {rank for rank, sums in members.items() if as_common or sums.whole != right}
        else:
            right = sum(sums.own_shards or 0 for sums in members.values())
            odd |= {rank for rank, sums in members.items() if (sums.whole - right) % 2**sums.bits}
    return sorted(odd)
