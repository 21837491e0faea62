"""Positions that count words, for a parser."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.model.batch import Tokens
from manyheads.model.positions.base import Distances, Positions, PositionSite
from manyheads.model.positions.sinusoidal import Sinusoids


class WordPositions(Positions):
    """Adds sinusoids of each piece's word, and of the next word at each symbol of the tree.

    With them the decoder finds its place in the sentence without learning to count, which takes a large treebank.
    """

    capture_obstacle = "model.word_positions looks words up from the host"

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.sinusoids = Sinusoids(site.config.max_positions + 1, site.config.d_model)
        self._marked_ids = np.array(getattr(site.config.word_marks, site.side), np.int64)

    @classmethod
    def check(cls, config: Config) -> None:
        if config.model.positions.name == "words":
            raise UserError("positions that count words go beside others: set model.word_positions=true")

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        if tokens.counts is not None:
            return self.sinusoids(tokens.counts)
        words_so_far = self._moves(tokens.ids).cumsum(0)
        return self.sinusoids(words_so_far - words_so_far[tokens.first_of_sentence])

    def counted_on(self, counts: Tensor, ids: Tensor) -> Tensor:
        return counts + self._moves(ids)

    def _moves(self, ids: Tensor) -> Tensor:
        """Return 1 for each id that moves on by a word, and 0 for the others."""
        return to_device(self._move_of_each_id, ids.device)[ids.clamp(max=len(self._move_of_each_id) - 1)]

    @cached_property
    def _move_of_each_id(self) -> np.ndarray:
        """A table whose last entry, 0, stands for all the ids after the last marked one."""
        return np.bincount(self._marked_ids, minlength=self._marked_ids.max(initial=0) + 2)
