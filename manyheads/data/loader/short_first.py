"""The short examples that `data.short_first` puts ahead of the first epoch.

A short pair leaves little doubt about which word translates which, so a new model learns its alignments sooner there.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from manyheads.data.examples import Examples

_FIRST_SHARE = 0.15
_LAST_SHARE = 0.7
_FEWEST_STAGES = 12


class Stage(NamedTuple):
    """A run of `size` examples, drawn from the `pool` shortest of one window."""

    pool: int
    size: int

    def drawn(self, window: Examples, order: np.ndarray) -> np.ndarray:
        """Return the stage's examples, as the first in the window's `order` that are short enough."""
        by_length = window.lengths[order].sum(axis=1).argsort(kind="stable")
        return order[np.sort(by_length[: self.pool])[: self.size]]


def stages(examples: int, window_sizes: Iterable[int]) -> Iterator[Stage]:
    """Yield a stage for each window until they have so many examples. Each draws from a larger share than the last.

    Their sizes do not depend on the text, so a run can resume within them without reading those before.
    """
    done = 0
    for window_size in window_sizes:
        if done == examples:
            return
        share = _FIRST_SHARE + (_LAST_SHARE - _FIRST_SHARE) * done / examples
        pool = math.ceil(share * window_size)
        size = min(pool, math.ceil(examples / _FEWEST_STAGES), examples - done)
        yield Stage(pool, size)
        done += size
