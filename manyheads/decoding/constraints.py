"""Between a search and the models: the tokens that every output opens with, and those that it may not have."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.data.tokenizers.base import EOS
from manyheads.decoding.beam import Stepper


class _Wrapper:
    """The base of a `Stepper` that stands between a search and another `Stepper`."""

    def __init__(self, writer: Stepper) -> None:
        self._writer = writer

    def keep(self, sentences: Tensor) -> None:
        """Go on with only the sentences at these indices."""
        self._writer.keep(sentences)


class Opening(_Wrapper):
    """A `Stepper` whose first step gives the model these tokens, in place of the search's own start token."""

    def __init__(self, writer: Stepper, tokens: list[int | np.ndarray]) -> None:
        """Each of `tokens` is the same for all sentences, or is an array with each one's."""
        super().__init__(writer)
        self._coming = tokens

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Take a step as `Stepper.step` does. The first feeds the model all the opening tokens, not `tokens`."""
        if not self._coming:
            return self._writer.step(tokens, parents)
        while self._coming:
            coming = self._coming.pop(0)
            given = torch.full_like(tokens, coming) if isinstance(coming, int) else tokens.new_tensor(coming)[parents]
            log_probs = self._writer.step(given, parents)
            parents = torch.arange(len(parents), device=parents.device)
        return log_probs


class EndingWith(_Wrapper):
    """A `Stepper` for a model that ends its answers with another token than the end token, as Gemma's chat does."""

    def __init__(self, writer: Stepper, end: int) -> None:
        super().__init__(writer)
        self._end = end

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Take a step as `Stepper.step` does, with that token's log-probability in the end token's place."""
        log_probs = self._writer.step(tokens, parents)
        log_probs[:, EOS] = log_probs[:, self._end]
        log_probs[:, self._end] = -torch.inf
        return log_probs


class Constrained(_Wrapper):
    """A `Stepper` that rules out the tokens which `decode.min_tokens` and `decode.no_repeat_ngram` forbid.

    As in transformers, the tokens `before` the output count towards a repeat.
    """

    def __init__(self, writer: Stepper, decode: DecodeConfig, before: Sequence[int] = ()) -> None:
        super().__init__(writer)
        self._fewest = decode.min_tokens
        self._size = decode.no_repeat_ngram
        self._written = 0
        self._before = before
        self._history: Tensor | None = None  # [hypotheses, tokens]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Take a step as `Stepper.step` does, and rule out an end that is too early and any repeated n-gram."""
        log_probs = self._writer.step(tokens, parents)
        if self._written < self._fewest:
            log_probs[:, EOS] = -torch.inf
        if self._size:
            self._forbid_repeats(log_probs, tokens[:, None], parents)
        self._written += 1
        return log_probs

    def _forbid_repeats(self, log_probs: Tensor, tokens: Tensor, parents: Tensor) -> None:
        """Add `tokens` to the history, and rule out in place each next token that would repeat an n-gram."""
        if self._history is None:
            self._history = tokens.new_tensor(self._before).expand(len(tokens), -1)
        else:
            self._history = torch.cat([self._history[parents], tokens], 1)
        history = self._history
        length = history.shape[1]
        if length >= self._size:
            runs = history.unfold(1, self._size, 1)
            would_repeat = (runs[..., :-1] == history[:, None, length - self._size + 1 :]).all(2)
            log_probs.scatter_add_(1, runs[..., -1], torch.where(would_repeat, -torch.inf, 0.0).to(log_probs.dtype))
