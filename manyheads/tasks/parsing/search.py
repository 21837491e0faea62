"""A search that can write nothing but a well-formed tree over the input's words."""

import logging
import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.trees import CLOSE, TOP, is_open
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import EOS
from manyheads.decoding.beam import Hypothesis, Stepper
from manyheads.decoding.ensemble import Ensemble
from manyheads.decoding.search import search
from manyheads.tasks.base import Task

log = logging.getLogger(__name__)

_NO_TAG = "XX"
_BESIDES_WORDS = 3  # in the smallest tree: a bracket, its close and the end token
_NEVER, _END, _CLOSE, _OPEN, _WORD = range(5)


def parse(
    task: Task, model: Ensemble, sentences: list[list[str]], decode: DecodeConfig, first_line: int
) -> list[tuple[list[str], float]]:
    """Return each sentence's best tree as symbols, with its score.

    Words that the model has no room for go under TOP, untagged.
    """
    most = task.max_length
    sources = []
    counts = []
    for by_word in task.by_word(sentences):
        fitting = bisect_left(list(accumulate(map(len, by_word))), most)
        counts.append(max(min(fitting, most - _BESIDES_WORDS), 0))
        sources.append([id_ for ids in by_word[: counts[-1]] for id_ in ids])

    def search_lines(lines: list[int]) -> list[list[Hypothesis]]:
        # A rank with no sentence parses one word, since ZeRO 3 needs it to take part.
        batch = [sources[line] for line in lines] or [[]]
        words = [counts[line] for line in lines] or [1]
        limits = [
            min(max(len(ids) + decode.max_extra_tokens + 1, count + _BESIDES_WORDS), most)
            for ids, count in zip(batch, words, strict=True)
        ]
        steer = partial(_WellFormed, labels=task.labels, words=words, limits=limits)
        numbers = [first_line + line for line in lines] or [0]
        return search(model.models, model.tokenizer, Sentences.from_ids(batch), limits, numbers, decode, 1, steer)

    hypotheses = model.in_batches({line: count for line, count in enumerate(counts) if count}, decode, search_lines)
    trees = []
    for line, words in enumerate(sentences):
        ids, score = hypotheses[line][0] if hypotheses.get(line) else ([], -math.inf)
        symbols = [task.labels[id_] for id_ in ids]
        if rest := len(words) - (counts[line] if ids else 0):
            log.warning("Line %d: its last %d words were not parsed", first_line + line, rest)
            symbols = [TOP, *symbols, *[_NO_TAG] * rest, CLOSE]
        trees.append((symbols, score))
    return trees


def _kind_of(symbol: str) -> int:
    """Return whether a tree's symbol closes a bracket, opens one, or tags a word."""
    if symbol == CLOSE:
        return _CLOSE
    return _OPEN if is_open(symbol) else _WORD


class _WellFormed:
    """A wrapper of a search's decoder, which keeps each tree well formed.

    It forbids each symbol after which the tree could not be finished within its limit.
    """

    def __init__(self, writer: Stepper, labels: Sequence[str], words: list[int], limits: list[int]) -> None:
        self._writer = writer
        kinds = [_kind_of(label) for label in labels]
        kinds[: EOS + 1] = [_NEVER] * EOS + [_END]
        self._kinds = torch.tensor(kinds)
        # For each hypothesis: the words to come, the open brackets, and the tokens that it may still write.
        self._state = torch.tensor([words, [0] * len(words), [limit + 1 for limit in limits]])

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Feed each hypothesis its last token, and return the next symbol's scores, with -inf for those forbidden."""
        self._kinds = self._kinds.to(tokens.device)
        last = self._kinds[tokens]
        words, depth, room = self._state.to(tokens.device)[:, parents]
        words = torch.where(last == _WORD, words - 1, words)
        room = room - 1
        depth = torch.where(last == _OPEN, depth + 1, torch.where(last == _CLOSE, depth - 1, depth))
        self._state = torch.stack([words, depth, room])
        allowed = {
            _NEVER: torch.zeros_like(words, dtype=torch.bool),
            _END: (words == 0) & (depth == 0),
            _CLOSE: (last != _OPEN) & (depth > words.clamp(max=1)),
            _OPEN: (words > 0) & (room >= words + depth + _BESIDES_WORDS),
            _WORD: (words > 0) & (depth > 0),
        }
        is_allowed = torch.stack(list(allowed.values()), dim=1)[:, self._kinds]
        return self._writer.step(tokens, parents).masked_fill_(~is_allowed, -torch.inf)

    def keep(self, sentences: Tensor) -> None:
        """Go on with only these sentences of the batch."""
        self._writer.keep(sentences)
