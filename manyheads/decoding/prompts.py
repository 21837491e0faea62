"""Continuing prompts with a decoder alone."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import EOS, START_TOKENS
from manyheads.decoding.beam import Hypothesis, Stepper
from manyheads.decoding.constraints import Constrained
from manyheads.decoding.ensemble import Ensemble
from manyheads.decoding.search import search

log = logging.getLogger(__name__)


def continuations(
    model: Ensemble, lines: Sequence[str], context: int, decode: DecodeConfig, first_line: int
) -> list[tuple[str, float]]:
    """Return the text that the model adds to each line, and its log-probability.

    It adds up to `decode.max_extra_tokens`. When the `context` of tokens is full, a new round goes on from its last
    half.
    """
    tokenizer = model.tokenizer
    prompts = tokenizer.encode(lines)
    model.warn_of_unknown(lines, first_line)
    texts = [list(ids) for ids in prompts]
    scores = [0.0] * len(lines)
    most = min(decode.max_extra_tokens, decode.max_tokens or decode.max_extra_tokens)
    wanted = {line: most for line, ids in enumerate(prompts) if ids and most}
    for line in wanted:
        if len(prompts[line]) >= context:
            log.warning(
                "Line %d fills the model's context of %d tokens: only its end is used", first_line + line, context
            )

    def write(decode: DecodeConfig, counts: dict[int, int], batch: list[int]) -> list[list[Hypothesis]]:
        recent = [texts[line][-(context - counts[line]) :] for line in batch]
        numbers = [first_line + line for line in batch]
        return _continue(model, recent, [counts[line] for line in batch], numbers, decode) if batch else []

    while wanted:
        counts = {line: min(left, max(context - len(texts[line]), 0) or context // 2) for line, left in wanted.items()}
        written: dict[int, list[Hypothesis]] = {}
        for is_one_token in (False, True):  # without a start token, nothing comes before the last of those
            alike = {
                line: count
                for line, count in counts.items()
                if (min(len(texts[line]), context - count) == 1) == is_one_token
            }
            written |= model.in_batches(alike, decode, partial(write, decode, counts))
        for line, hypotheses in written.items():
            ids, score = hypotheses[0] if hypotheses else ([], -math.inf)
            texts[line] += ids
            scores[line] += score * decode.penalty(len(ids) + 1)
            wanted[line] = wanted[line] - len(ids) if len(ids) == counts[line] else 0
        wanted = {line: left for line, left in wanted.items() if left}
        decode = decode.model_copy(update={"seed": decode.seed + (1 << 32)})  # other draws in the next round
    return [
        (tokenizer.decode(text)[len(tokenizer.decode(prompt)) :], score)
        for prompt, text, score in zip(prompts, texts, scores, strict=True)
    ]


def _continue(
    model: Ensemble, prompts: list[list[int]], counts: list[int], lines: list[int], decode: DecodeConfig
) -> list[list[Hypothesis]]:
    """Return the best continuation of each prompt in one batch, of at most its count of tokens.

    GPT-2's start token only parts documents, and its prompts are given without one.
    """

    def steer(writer: Stepper) -> Stepper:
        return _FromPrompts(Constrained(writer, decode), [ids[-1] for ids in prompts], counts)

    config = model.models[0].model.config
    start = [] if config.start_token == "eos" else [START_TOKENS.get(config.start_token, EOS)]
    before_the_last = np.array([id_ for ids in prompts for id_ in (*start, *ids[:-1])], np.int64)
    given = Sentences(before_the_last, np.array([len(start) + len(ids) - 1 for ids in prompts]))
    return search(model.models, model.tokenizer, given, [count + 1 for count in counts], lines, decode, 1, steer)


class _FromPrompts:
    """A `Stepper` that goes on from prompts, each for a count of tokens.

    A search begins with a start token, and pays for an end token. This one begins with each prompt's last token, and
    stops for nothing once it has written its count.
    """

    def __init__(self, writer: Stepper, lasts: list[int], counts: list[int]) -> None:
        self._writer = writer
        self._lasts: Tensor | None = torch.tensor(lasts)
        self._left = torch.tensor(counts)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Take a step as `Stepper.step` does. The end token is free for a hypothesis that has written its count."""
        if self._lasts is not None:
            tokens = self._lasts.to(tokens.device)[parents]
            self._lasts = None
        log_probs = self._writer.step(tokens, parents)
        self._left = self._left.to(tokens.device)[parents] - 1
        log_probs[:, EOS].masked_fill_(self._left < 0, 0)
        return log_probs

    def keep(self, sentences: Tensor) -> None:
        """Go on with only the sentences at these indices."""
        self._writer.keep(sentences)
