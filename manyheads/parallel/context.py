"""Context parallelism, as in DeepSpeed's Ulysses: the ranks of a group each have a run of a micro-batch's tokens.

Around attention they exchange those for some of the heads of all the tokens. They sum gradients as data ranks do.
"""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from manyheads.parallel.all_to_all import all_to_all
from manyheads.parallel.group import ALONE, Group


@dataclass(frozen=True)
class Division:
    """How the ranks of a group divide some rows. With a group of one, each method returns what it is given."""

    group: Group = ALONE
    counts: tuple[int, ...] = ()  # each rank's

    @classmethod
    def evenly(cls, group: Group, rows: int) -> Self:
        """Return the division of this many rows into runs that differ by at most one, so that none is padded."""
        return cls(
            group, tuple(rows * (rank + 1) // group.size - rows * rank // group.size for rank in range(group.size))
        )

    @property
    def own(self) -> slice:
        """This rank's rows."""
        start = sum(self.counts[: self.group.rank])
        return slice(start, start + self.counts[self.group.rank])

    def own_rows(self, x: Tensor) -> Tensor:
        """Return a copy of this rank's rows of `x`. A view would keep all the others in memory."""
        return x[self.own].clone() if self.counts else x

    def gathered(self, x: Tensor) -> Tensor:
        """Return every rank's rows, one after another. Their gradients are summed over the ranks."""
        if not self.counts:
            return x
        return all_to_all(x.repeat(self.group.size, 1), self.group, self._own_counts, list(self.counts))

    def to_heads(self, x: Tensor) -> Tensor:
        """Exchange [own tokens, heads, size] for [all tokens, own heads, size].

        Where there are too few heads, as of keys that queries share, each is sent to all the ranks that need it.
        """
        ranks = self.group.size
        if x.shape[1] % ranks:
            x = x.repeat_interleave(ranks // math.gcd(x.shape[1], ranks), dim=1)
        by_rank = x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)
        return all_to_all(by_rank, self.group, self._own_counts, list(self.counts))

    def to_tokens(self, x: Tensor) -> Tensor:
        """Exchange [all tokens, own heads, size] for [own tokens, heads, size]."""
        by_rank = all_to_all(x, self.group, list(self.counts), self._own_counts)
        return by_rank.unflatten(0, (self.group.size, -1)).transpose(0, 1).flatten(1, 2)

    @property
    def _own_counts(self) -> list[int]:
        return [self.counts[self.group.rank]] * self.group.size


UNDIVIDED = Division()
