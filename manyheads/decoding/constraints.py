"""Between a search and the models: the tokens that every output opens with, and those that it may not have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.data.tokenizers.base import EOS
from manyheads.decoding.beam import Stepper


class _Wrapper:
    def __init__(self, writer: Stepper) -> None:
        self._writer = writer

    def keep(self, sentences: Tensor) -> None:
        self._writer.keep(sentences)


class Opening(_Wrapper):
    """The first step gives the model these tokens, in place of the search's own start token."""

    def __init__(self, writer: Stepper, tokens: list[int]) -> None:
        super().__init__(writer)
        self._coming = tokens

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        if not self._coming:
            return self._writer.step(tokens, parents)
        while self._coming:
            log_probs = self._writer.step(torch.full_like(tokens, self._coming.pop(0)), parents)
            parents = torch.arange(len(parents), device=parents.device)
        return log_probs


class Constrained(_Wrapper):
    """By `decode.min_tokens` and `decode.no_repeat_ngram`. As in transformers, the tokens `before` are in a repeat."""

    def __init__(self, writer: Stepper, decode: DecodeConfig, before: Sequence[int] = ()) -> None:
        super().__init__(writer)
        self._fewest, self._size, self._written = decode.min_tokens, decode.no_repeat_ngram, 0
        self._before = before
        self._history: Tensor | None = None  # [hypotheses, tokens]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        log_probs = self._writer.step(tokens, parents)
        if self._written < self._fewest:
            log_probs[:, EOS] = -torch.inf
        if self._size:
            self._forbid_repeats(log_probs, tokens[:, None], parents)
        self._written += 1
        return log_probs

    def _forbid_repeats(self, log_probs: Tensor, tokens: Tensor, parents: Tensor) -> None:
        if self._history is None:
            history = self._history = tokens.new_tensor(self._before).expand(len(tokens), -1)
        else:
            history = self._history = torch.cat([self._history[parents], tokens], 1)
        if (length := history.shape[1]) >= self._size:
            runs = history.unfold(1, self._size, 1)
            would_repeat = (runs[..., :-1] == history[:, None, length - self._size + 1 :]).all(2)
            log_probs.scatter_add_(1, runs[..., -1], torch.where(would_repeat, -torch.inf, 0.0).to(log_probs.dtype))
