"""Word alignments: which source words each word of a translation came from, and how sure the model is of the word."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.stems import Span
from manyheads.data.corpora.text import single_spaced
from manyheads.data.links import Link
from manyheads.decoding.ensemble import Ensemble

# These agree best with eflomal's links on validation text, in English and German and in Japanese and English.
_LEAST_WEIGHT = 0.28
_UNSEEN_WEIGHT = 0.2  # so that a source word which nothing attends to gains no link from a trace of weight


class Words(NamedTuple):
    """A text, with the places of the words that are to be aligned. Any text before the first is a prefix."""

    text: str
    spans: Sequence[Span]

    def after(self, prefix: str | None) -> "Words":
        """Return the same words behind a prefix and a space."""
        shift = len(prefix) + 1 if prefix else 0
        text = f"{prefix} {self.text}" if prefix else self.text
        return Words(text, [(start + shift, stop + shift) for start, stop in self.spans])


class Alignment(NamedTuple):
    """How strongly each target word is tied to each source word, and the log-probability of each target word."""

    weights: np.ndarray  # [target words, source words]. What a row lacks of 1 went to no word
    scores: np.ndarray  # [target words]

    def shares(self) -> np.ndarray:
        """Return how each target word's weight is shared among the source words. Each row sums to 1."""
        weights = self._both_ways() + 1e-6
        return weights / weights.sum(1, keepdims=True)

    def links(self) -> list[Link]:
        """Return each pair of a source word and a target word that are tied firmly, by their indices."""
        targets, sources = (self._both_ways() > _LEAST_WEIGHT).nonzero()
        return sorted(zip(sources.tolist(), targets.tolist(), strict=True))

    def _both_ways(self) -> np.ndarray:
        """Return the weights, lowered for a source word that draws the attention of many target words."""
        return self.weights / np.sqrt(self.weights.sum(0) + _UNSEEN_WEIGHT)


def align(model: Ensemble, pairs: Sequence[tuple[Words, Words]], decode: DecodeConfig) -> list[Alignment]:
    """Have the model read each target as the translation of its source, and return how their words belong together.

    A word that lies past the model's last position is tied to nothing.
    """
    sources = [_tokens(model, source, "source") for source, _ in pairs]
    targets = [_tokens(model, target, "target") for _, target in pairs]
    attended = model.attention([ids for ids, _ in sources], [ids for ids, _ in targets], decode)
    alignments = []
    for (_, in_source), (_, in_target), (weights, log_probabilities) in zip(sources, targets, attended, strict=True):
        mean_of_tokens = in_target / in_target.sum(1, keepdims=True).clip(1)
        alignments.append(Alignment(mean_of_tokens @ weights @ in_source.T, in_target @ log_probabilities))
    return alignments


def links_of_pairs(
    model: Ensemble, pairs: Sequence[Sequence[str]], sources: Sequence[str], decode: DecodeConfig, first_line: int = 1
) -> list[list[Link]]:
    """Return the links of each pair, whose words lie between spaces. `sources` have their prefixes."""
    model.encode(sources, first_line)  # for its warnings
    model.encode([pair[1] for pair in pairs], first_line, side="target")
    sides = []
    for source, pair in zip(sources, pairs, strict=True):
        prefix = source.removesuffix(pair[0]).strip()
        sides.append((_between_spaces(pair[0]).after(prefix), _between_spaces(pair[1])))
    return [alignment.links() for alignment in align(model, sides, decode)]


def _between_spaces(text: str) -> Words:
    spaced = single_spaced(text)
    return Words(spaced, [word.span() for word in re.finditer(r"\S+", spaced)])


def _tokens(model: Ensemble, words: Words, side: str) -> tuple[list[int], np.ndarray]:
    """Return a text's ids, and a matrix [words, tokens] with a 1 where a token spells some of a word.

    A token that is only a space, or only some bytes of a character, counts for the word that follows.
    """
    ids, offsets = model.tokenizer.encode_with_offsets(words.text, side == "target")
    ids = ids[: model.room(side)]
    token_starts, token_stops = np.array(offsets[: len(ids)], np.int64).reshape(-1, 2).T
    word_starts, word_stops = np.array(words.spans, np.int64).reshape(-1, 2).T[:, :, None]
    is_blank = np.array([not words.text[start:stop].strip() for start, stop in offsets[: len(ids)]], bool)
    token_stops = np.where(is_blank, token_stops + 1, token_stops)
    return ids, ((token_starts < word_stops) & (token_stops > word_starts)).astype(np.float32)
