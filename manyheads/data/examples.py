"""Tokenised sentence pairs, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from manyheads.data.tokenizer import EOS


@dataclass(frozen=True)
class Sentences:
    """One side of some pairs. Every sentence ends with the end-of-sentence token, which its length counts."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_ids(cls, sentences: Sequence[Sequence[int]]) -> Self:
        tokens = np.fromiter(chain.from_iterable((*ids, EOS) for ids in sentences), np.int32)
        return cls(tokens, np.array([len(ids) + 1 for ids in sentences], np.int64))

    @classmethod
    def join(cls, parts: Sequence["Sentences"]) -> Self:
        return cls(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, indices: np.ndarray) -> "Sentences":
        lengths = self.lengths[indices]
        return Sentences(self.tokens[np.repeat(self.starts[indices], lengths) + positions(lengths)], lengths)

    def between(self, start: int, stop: int) -> "Sentences":
        lengths = self.lengths[start:stop]
        return Sentences(self.tokens[self.starts[start] :][: lengths.sum()], lengths)


@dataclass(frozen=True)
class Examples:
    source: Sentences
    target: Sentences

    @classmethod
    def from_ids(cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> Self:
        return cls(Sentences.from_ids(sources), Sentences.from_ids(targets))

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> Self:
        return cls(Sentences.join([part.source for part in parts]), Sentences.join([part.target for part in parts]))

    def __len__(self) -> int:
        return len(self.source.lengths)

    @cached_property
    def lengths(self) -> np.ndarray:
        """[examples, 2]: source and target."""
        return np.stack([self.source.lengths, self.target.lengths], axis=1)

    def take(self, indices: np.ndarray) -> "Examples":
        return Examples(self.source.take(indices), self.target.take(indices))

    def between(self, start: int, stop: int) -> "Examples":
        return Examples(self.source.between(start, stop), self.target.between(start, stop))


def positions(lengths: np.ndarray) -> np.ndarray:
    """Each packed token's place in its sentence."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
