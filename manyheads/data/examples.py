"""Tokenised examples, packed end to end.

For an encoder-decoder both sides are tokens. For a decoder alone the source is empty. For an encoder alone the
target's rows are (label, start, stop): each label is predicted from that span of its example's source.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from manyheads.data.tokenizers.base import Frame, Tokenizer

_LONG_SENTENCE = 256
_PLAIN = Frame()

Labelled = tuple[list[int], list[tuple[int, int, int]]]  # a source without its frame, and spans of it within that


@dataclass(frozen=True)
class Sentences:
    """One side of some examples. A sentence's length counts its frame, which has its end token."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_ids(cls, sentences: Sequence[Sequence[int]], frame: Frame = _PLAIN) -> Self:
        before, end, size = *frame, frame.size
        tokens = np.fromiter(chain.from_iterable((*before, *ids, *end) for ids in sentences), np.int32)
        return cls(tokens, np.array([len(ids) + size for ids in sentences], np.int64))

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
    def from_ids(
        cls,
        sources: Sequence[Sequence[int]],
        targets: Sequence[Sequence[int]],
        frames: Sequence[Frame] = (_PLAIN, _PLAIN),
    ) -> Self:
        return cls(Sentences.from_ids(sources, frames[0]), Sentences.from_ids(targets, frames[1]))

    @classmethod
    def from_pairs(cls, pairs: Sequence[Sequence[str]], tokenizer: Tokenizer, most: int | None = None) -> Self:
        """Each side is cut to `most` tokens with its frame."""
        frames = tokenizer.frame("source"), tokenizer.frame("target")
        sides = tokenizer.encode([pair[0] for pair in pairs]), tokenizer.encode_targets([pair[1] for pair in pairs])
        sources, targets = (
            [ids[: most and max(most - frame.size, 0)] for ids in side]
            for side, frame in zip(sides, frames, strict=True)
        )
        return cls.from_ids(sources, targets, frames)

    @classmethod
    def from_targets(cls, target: Sentences) -> Self:
        return cls(Sentences(target.tokens[:0], np.zeros_like(target.lengths)), target)

    @classmethod
    def from_labelled(cls, labelled: Iterable[Labelled], frame: Frame = _PLAIN) -> Self:
        examples = list(labelled)
        spans = np.array([span for _, spans in examples for span in spans], np.int32).reshape(-1, 3)
        counts = np.array([len(spans) for _, spans in examples], np.int64)
        return cls(Sentences.from_ids([ids for ids, _ in examples], frame), Sentences(spans, counts))

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> Self:
        return cls(Sentences.join([part.source for part in parts]), Sentences.join([part.target for part in parts]))

    def __len__(self) -> int:
        return len(self.source.lengths)

    @cached_property
    def lengths(self) -> np.ndarray:
        """[examples, 2]: source and target."""
        return np.stack([self.source.lengths, self.target.lengths], axis=1)

    @property
    def has_spans(self) -> bool:
        return self.target.tokens.ndim == 2

    @property
    def labels(self) -> np.ndarray:
        """What the model is to predict."""
        return self.target.tokens[:, 0] if self.has_spans else self.target.tokens

    def take(self, indices: np.ndarray) -> "Examples":
        return Examples(self.source.take(indices), self.target.take(indices))

    def between(self, start: int, stop: int) -> "Examples":
        return Examples(self.source.between(start, stop), self.target.between(start, stop))

    def swapped(self, chosen: np.ndarray) -> "Examples":
        """With source and target changing places in the examples where `chosen` is true."""
        sides, numbers = Sentences.join([self.source, self.target]), np.arange(len(self))
        return Examples(sides.take(numbers + len(self) * chosen), sides.take(numbers + len(self) * ~chosen))


def positions(lengths: np.ndarray) -> np.ndarray:
    """Each packed token's place in its sentence."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def fewer_if_long(count: int, mean_length: float) -> int:
    """A count of examples to hold at once, lowered so that long ones take no more memory than sentences."""
    return max(min(count, int(count * _LONG_SENTENCE / max(mean_length, 1))), 1)
