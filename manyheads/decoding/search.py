"""One batch's search over token ids: the models as a `Stepper`, driven by beam search or by sampling."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.config.decode import DecodeConfig
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import EOS, START_TOKENS, Frame, Tokenizer
from manyheads.decoding.beam import Hypothesis, Stepper, beam_search
from manyheads.decoding.constraints import EndingWith, Opening
from manyheads.decoding.sampling import sample
from manyheads.model.inference import Decoding, Inference


def search(
    models: Sequence[Inference],
    tokenizer: Tokenizer,
    given: Sentences,
    limits: list[int],
    lines: list[int],
    decode: DecodeConfig,
    n_best: int,
    steer: Callable[[Stepper], Stepper] = lambda writer: writer,
    frame: Frame | None = None,
) -> list[list[Hypothesis]]:
    """Return the `n_best` hypotheses for each sentence, by beam search or by sampling, on this data rank alone.

    `given` has the sources, or a decoder's prompts. `lines` has their numbers, on which samples depend. `steer` may
    change what the search sees.

    A hypothesis lacks the tokens of `frame`, but the length penalty counts those before it, as transformers does.
    """
    before, end = frame or Frame()
    config = models[0].model.config
    backend = models[0].grid.backend
    start: int | np.ndarray = START_TOKENS.get(config.start_token, end[-1])
    if config.is_prompted:  # the first step reads each prompt's last token
        lasts = given.starts + given.lengths - 1
        start = given.tokens[lasts]
        given = Sentences(np.delete(given.tokens, lasts), given.lengths - 1)
    decodings = [Decoding(model, given) for model in models]
    writer: Stepper = Writer(decodings, tokenizer.never_written)
    is_continuation = not (config.encoder_layers or config.is_prompted)
    if not is_continuation:
        writer = Opening(writer, [start, *before])
    if end[0] != EOS:
        writer = EndingWith(writer, end[0])
    if decode.samples:
        hypotheses = sample(steer(writer), limits, lines, n_best, decode, backend.device, is_continuation, len(before))
    else:
        hypotheses = beam_search(
            steer(writer),
            limits,
            decode.beam,
            lambda length: decode.penalty(len(before) + length),
            n_best,
            backend,
            is_continuation,
            decode.early_stopping,
        )
    for decoding in decodings:
        decoding.finish()
    return hypotheses


class Writer(NamedTuple):
    """The `Stepper` of an ensemble, which gives the searches the mean of its models' next tokens."""

    decodings: list[Decoding]
    never_written: list[int]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Step every model, and return the log of their mean probabilities, with `never_written` ruled out."""
        log_probs = log_mean([decoding.step(tokens, parents) for decoding in self.decodings])
        log_probs[:, self.never_written] = -torch.inf
        return log_probs

    def keep(self, sentences: Tensor) -> None:
        """Go on with only the sentences at these indices."""
        for decoding in self.decodings:
            decoding.keep(sentences)


def log_mean(log_probs: list[Tensor]) -> Tensor:
    """Return the log of the mean of the probabilities whose logs these are."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))
