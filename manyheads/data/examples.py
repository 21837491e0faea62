"""Tokenised examples, packed end to end.

For an encoder-decoder both sides are tokens. For a decoder alone the source is a prompt, or empty. For an encoder
alone the target's rows are (label, start, stop): each label is predicted from that span of its example's source.

An example may have further named arrays, such as a weight for each label or a number from a column of its corpus.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from manyheads.data.tokenizers.base import EOS, Frame, Tokenizer
from manyheads.errors import UserError

LABEL_WEIGHTS = "label_weights"  # the name of an array that says how much each label counts
GROUP = "group"  # the name of an array that `Examples.ungrouped` adds
CORPUS = "corpus"  # the name of an array with the number of each example's corpus, for a loss that samples
REFERENCE = "reference"  # the name of an array with a reference model's log-probability of each target
_PARTS = "_parts"  # ends the name of an array that has the lengths of a group's members in another array
GROUP_SIZES = f"target{_PARTS}"  # the name of an array that only grouped examples have
_LONG_SENTENCE = 256
_PLAIN = Frame()

Labelled = tuple[list[int], list[tuple[int, int, int]]]  # a source without its frame, and spans of it within that


@dataclass(frozen=True)
class Sentences:
    """One named array of some examples, such as their sources. A sentence's length counts its end token."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_ids(cls, sentences: Sequence[Sequence[int]], frame: Frame = _PLAIN) -> Self:
        """Pack these lists of ids end to end, each with the frame's tokens around it."""
        before, end = frame
        size = frame.size
        tokens = np.fromiter(chain.from_iterable((*before, *ids, *end) for ids in sentences), np.int32)
        return cls(tokens, np.array([len(ids) + size for ids in sentences], np.int64))

    @classmethod
    def from_numbers(cls, numbers: Sequence[Sequence[float]]) -> Self:
        """Return an array of these numbers, of which each example may have any count."""
        values = np.fromiter(chain.from_iterable(numbers), np.float32)
        return cls(values, np.array([len(of_example) for of_example in numbers], np.int64))

    @classmethod
    def join(cls, parts: Sequence["Sentences"]) -> Self:
        """Return the sentences of all the parts, one part after another."""
        return cls(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))

    @cached_property
    def starts(self) -> np.ndarray:
        """The index in `tokens` at which each sentence starts."""
        return np.cumsum(self.lengths) - self.lengths

    def take(self, indices: np.ndarray) -> "Sentences":
        """Return the sentences at these indices, in that order."""
        lengths = self.lengths[indices]
        token_indices = np.repeat(self.starts[indices], lengths) + positions(lengths)
        return Sentences(self.tokens[token_indices], lengths)

    def between(self, start: int, stop: int) -> "Sentences":
        """Return the sentences from `start` up to `stop`, without copying their tokens."""
        lengths = self.lengths[start:stop]
        return Sentences(self.tokens[self.starts[start] :][: lengths.sum()], lengths)


@dataclass(frozen=True)
class Examples:
    """Some examples as named arrays. The loader and the shards carry the `further` ones without knowing them."""

    source: Sentences
    target: Sentences
    further: Mapping[str, Sentences] = field(default_factory=dict)

    def __post_init__(self) -> None:
        weights = self.further.get(LABEL_WEIGHTS)
        if weights and not np.array_equal(weights.lengths, self.target.lengths):
            raise UserError(f"{LABEL_WEIGHTS} must have one value for each label")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Sentences]) -> Self:
        """Return the examples with these arrays, among which are `source` and `target`."""
        further = dict(arrays)
        return cls(further.pop("source"), further.pop("target"), further)

    @property
    def arrays(self) -> dict[str, Sentences]:
        """All the arrays by name: `source`, `target` and the further ones."""
        return {"source": self.source, "target": self.target, **self.further}

    def with_arrays(self, **arrays: Sentences) -> Self:
        """Return the examples with these arrays added, or in the place of those of the same names."""
        for name, array in arrays.items():
            if len(array.lengths) != len(self):
                raise UserError(f"{name} has values for {len(array.lengths)} examples, and there are {len(self)}")
        return self.from_arrays(self.arrays | arrays)

    @classmethod
    def from_ids(
        cls,
        sources: Sequence[Sequence[int]],
        targets: Sequence[Sequence[int]],
        frames: Sequence[Frame] = (_PLAIN, _PLAIN),
    ) -> Self:
        """Return examples of these sources and targets, each side within its own frame."""
        if not frames[0].size:  # a blank source still needs a token to attend to
            sources = [ids or [EOS] for ids in sources]
        return cls(Sentences.from_ids(sources, frames[0]), Sentences.from_ids(targets, frames[1]))

    @classmethod
    def from_pairs(cls, pairs: Sequence[Sequence[str]], tokenizer: Tokenizer, most: int | None = None) -> Self:
        """Tokenise pairs of a source and a target text. Each side is cut to `most` tokens, counting its frame."""
        frames = tokenizer.frame("source"), tokenizer.frame("target")
        sources = tokenizer.encode([pair[0] for pair in pairs])
        targets = tokenizer.encode_targets([pair[1] for pair in pairs])

        def cut(side: list[list[int]], frame: Frame) -> list[list[int]]:
            room = max(most - frame.size, 0) if most else most
            return [ids[:room] for ids in side]

        return cls.from_ids(cut(sources, frames[0]), cut(targets, frames[1]), frames)

    @classmethod
    def from_targets(cls, target: Sentences) -> Self:
        """Return examples with these targets and empty sources, as a decoder alone takes them."""
        return cls(Sentences(target.tokens[:0], np.zeros_like(target.lengths)), target)

    @classmethod
    def from_labelled(cls, labelled: Iterable[Labelled], frame: Frame = _PLAIN) -> Self:
        """Return examples for an encoder alone: each a framed source, with its labelled spans as the target."""
        examples = list(labelled)
        spans = np.array([span for _, spans in examples for span in spans], np.int32).reshape(-1, 3)
        counts = np.array([len(spans) for _, spans in examples], np.int64)
        return cls(Sentences.from_ids([ids for ids, _ in examples], frame), Sentences(spans, counts))

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> Self:
        """Return the examples of all the parts, one part after another."""
        by_name = [part.arrays for part in parts]
        return cls.from_arrays({name: Sentences.join([arrays[name] for arrays in by_name]) for name in by_name[0]})

    def __len__(self) -> int:
        return len(self.source.lengths)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The length of each example's source and target, of shape [examples, 2]."""
        return np.stack([self.source.lengths, self.target.lengths], axis=1)

    @property
    def has_spans(self) -> bool:
        """Whether the targets are rows of (label, start, stop), and not tokens."""
        return self.target.tokens.ndim == 2

    @property
    def labels(self) -> np.ndarray:
        """The ids that the model is to predict: the target tokens, or the spans' labels."""
        return self.target.tokens[:, 0] if self.has_spans else self.target.tokens

    @cached_property
    def label_totals(self) -> np.ndarray:
        """For each example, the sum of its labels' weights. Without weights, that is the count of its labels."""
        if LABEL_WEIGHTS not in self.further:
            return self.target.lengths
        owners = np.repeat(np.arange(len(self)), self.target.lengths)
        return np.bincount(owners, self.further[LABEL_WEIGHTS].tokens, len(self))

    def take(self, indices: np.ndarray) -> "Examples":
        """Return the examples at these indices, in that order."""
        return Examples.from_arrays({name: array.take(indices) for name, array in self.arrays.items()})

    def between(self, start: int, stop: int) -> "Examples":
        """Return the examples from `start` up to `stop`."""
        return Examples.from_arrays({name: array.between(start, stop) for name, array in self.arrays.items()})

    def end_to_end(self) -> Sentences:
        """Return each example's source and target as one sequence."""
        in_turn = np.arange(2 * len(self)).reshape(2, -1).T.ravel()
        return Sentences(Sentences.join([self.source, self.target]).take(in_turn).tokens, self.lengths.sum(axis=1))

    def swapped(self, chosen: np.ndarray) -> "Examples":
        """Return the examples with source and target changing places where `chosen` is true."""
        sides = Sentences.join([self.source, self.target])
        sources = np.arange(len(self))
        targets = sources + len(self)
        return self.with_arrays(
            source=sides.take(np.where(chosen, targets, sources)),
            target=sides.take(np.where(chosen, sources, targets)),
        )

    def grouped(self, sizes: Sequence[int]) -> "Examples":
        """Return each run of this many neighbours as one example, such as the two sequences of a preference.

        Shuffling and batching then keep a group together, and `ungrouped` parts it again within its micro-batch.
        """
        counts = np.array(sizes, np.int64)
        if counts.sum() != len(self) or counts.min(initial=1) < 1:
            raise UserError(f"the groups must each have an example, and {len(self)} in all")
        owners = np.repeat(np.arange(len(counts)), counts)
        arrays = {}
        for name, array in self.arrays.items():
            arrays[name] = Sentences(array.tokens, np.bincount(owners, array.lengths, len(counts)).astype(np.int64))
            arrays[name + _PARTS] = Sentences(array.lengths, counts)
        return Examples.from_arrays(arrays)

    def ungrouped(self) -> "Examples":
        """Return the members of each group as examples again. The array `group` numbers their groups from 0."""
        if GROUP_SIZES not in self.further:
            return self
        arrays = {}
        for name, array in self.arrays.items():
            if name + _PARTS in self.further:
                arrays[name] = Sentences(array.tokens, self.further[name + _PARTS].tokens)
                if arrays[name].lengths.sum() != len(array.tokens):
                    raise UserError("the examples of a group must keep their lengths: set data.subword_dropout=0")
        numbers = np.repeat(np.arange(len(self)), self.further[GROUP_SIZES].lengths)
        return Examples.from_arrays(arrays | {GROUP: Sentences(numbers, np.ones_like(numbers))})


def positions(lengths: np.ndarray) -> np.ndarray:
    """Return each packed token's position in its sentence, given the sentences' lengths."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def fewer_if_long(count: int, mean_length: float) -> int:
    """Return how many examples to hold at once: `count`, or fewer so that long ones take no more memory."""
    in_same_memory = int(count * _LONG_SENTENCE / max(mean_length, 1))
    return max(min(count, in_same_memory), 1)
