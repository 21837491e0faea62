"""Subword dropout on token ids: pieces are split at random into smaller ones that spell the same text.

SentencePiece's own sampling draws from a generator that cannot be placed, so a resumed run could not repeat it.
"""

from pathlib import Path

import numpy as np

from manyheads.data.examples import Examples, Sentences
from manyheads.data.tokenizer import ordinary_pieces


class SubwordDropout:
    def __init__(self, tokenizer: Path, rate: float, longest: int) -> None:
        """A sentence that would grow beyond `longest` tokens stays as it is."""
        self._rate, self._longest = rate, longest
        pieces = ordinary_pieces(tokenizer)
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
        return Examples(self._resplit(examples.source, rng), self._resplit(examples.target, rng))

    def _resplit(self, side: Sentences, rng: np.random.Generator) -> Sentences:
        """Each piece splits with the given chance, in any one of its ways, and so does each half."""
        tokens, ends = side.tokens.astype(np.int32), side.starts + side.lengths
        untried = np.arange(len(tokens))
        while len(untried):
            chosen = untried[rng.random(len(untried), np.float32) < self._rate]
            chosen = chosen[self._counts[tokens[chosen]] > 0]
            ids = tokens[chosen]
            tokens[chosen], seconds = self._halves[self._firsts[ids] + rng.integers(self._counts[ids])].T
            tokens = np.insert(tokens, chosen + 1, seconds)
            ends = ends + chosen.searchsorted(ends)
            untried = ((chosen + np.arange(len(chosen)))[:, None] + [0, 1]).ravel()
        split = Sentences(tokens, np.diff(ends, prepend=0))
        if (too_long := split.lengths > self._longest).any():
            return Sentences.join([split, side]).take(np.arange(len(ends)) + len(ends) * too_long)
        return split
