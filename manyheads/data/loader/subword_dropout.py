"""Subword dropout on token ids: pieces are split at random into smaller ones that spell the same text.

SentencePiece's own sampling draws from a generator that cannot be placed, so a resumed run could not repeat it.
"""

import numpy as np

from manyheads.data.examples import Examples, Sentences
from manyheads.data.tokenizers.base import Tokenizer

_NONE = np.zeros(0, np.int64)


class SubwordDropout:
    def __init__(self, tokenizer: Tokenizer, rate: float, longest: int) -> None:
        """A sentence that would grow beyond `longest` tokens stays as it is."""
        self._rate, self._longest = rate, longest
        pieces = tokenizer.ordinary_pieces()
        ids = {piece: id_ for id_, piece in enumerate(pieces) if piece}
        splits = [
            [
                (ids[piece[:cut]], ids[piece[cut:]])
                for cut in range(1, len(piece))
                if piece[:cut] in ids and piece[cut:] in ids
            ]
            for piece in pieces
        ]
        self._counts = np.array([len(ways) for ways in splits])
        self._firsts = np.cumsum(self._counts) - self._counts
        self._halves = np.array([way for ways in splits for way in ways], np.int32).reshape(-1, 2)

    def apply(self, examples: Examples, rng: np.random.Generator) -> Examples:
        source, _ = self._resplit(examples.source, rng)
        target, _ = self._resplit(examples.target, rng)
        return examples.with_arrays(source=source, target=target)

    def apply_to_source(self, examples: Examples, rng: np.random.Generator) -> Examples:
        """Labelled spans move with their text."""
        source, target = examples.source, examples.target
        if not examples.has_spans:
            return examples.with_arrays(source=self._resplit(source, rng)[0])
        owners = np.repeat(np.arange(len(examples)), target.lengths)[:, None]
        split, bounds = self._resplit(source, rng, owners, target.tokens[:, 1:].astype(np.int64))
        spans = Sentences(np.hstack([target.tokens[:, :1], bounds]), target.lengths)
        return examples.with_arrays(source=split, target=spans)

    def _resplit(
        self, side: Sentences, rng: np.random.Generator, owners: np.ndarray = _NONE, bounds: np.ndarray = _NONE
    ) -> tuple[Sentences, np.ndarray]:
        """Each piece splits with the given chance, in any one of its ways, and so does each half.

        `bounds` are places within the sentences `owners`, and are returned as they are afterwards.
        """
        tokens, ends, marks = side.tokens.astype(np.int32), side.starts + side.lengths, side.starts[owners] + bounds
        untried = np.arange(len(tokens))
        while len(untried):
            chosen = untried[rng.random(len(untried), np.float32) < self._rate]
            chosen = chosen[self._counts[tokens[chosen]] > 0]
            ids = tokens[chosen]
            tokens[chosen], seconds = self._halves[self._firsts[ids] + rng.integers(self._counts[ids])].T
            tokens = np.insert(tokens, chosen + 1, seconds)
            ends, marks = ends + chosen.searchsorted(ends), marks + chosen.searchsorted(marks)
            untried = ((chosen + np.arange(len(chosen)))[:, None] + [0, 1]).ravel()
        split = Sentences(tokens, np.diff(ends, prepend=0))
        too_long = split.lengths > self._longest
        bounds = np.where(too_long[owners], bounds, marks - split.starts[owners])
        if too_long.any():
            split = Sentences.join([split, side]).take(np.arange(len(ends)) + np.where(too_long, len(ends), 0))
        return split, bounds
