"""A micro-batch as tensors. Tokens are packed end to end: only attention knows where sentences start."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from manyheads.data.examples import Sentences, positions
from manyheads.data.stream import MicroBatch
from manyheads.data.tokenizer import BOS
from manyheads.model.loss import LIKELIHOOD, Objective
from manyheads.model.noise import is_hashed, token_keys
from manyheads.model.spans import SpanBuilder, Spans, to_device


@dataclass(frozen=True)
class Tokens:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: places within sentences
    offset: int = 0  # tokens before these in the step's whole batch
    noise: tuple[int, int] | None = None  # the seed and step that dropout draws from; none turns it off
    keys: Tensor | None = None  # [tokens]: a hash of the seed, the step and each one's offset, for dropout on a GPU
    # What self-attention is to know of positions, if the model tells it: see `Transformer.locate`.
    rotation: Tensor | None = None  # [tokens, d_k]
    bias: Tensor | None = None  # [heads, queries, keys]

    @classmethod
    def of(cls, side: Sentences, device: torch.device, offset: int = 0, noise: tuple[int, int] | None = None) -> Self:
        ids, places = to_device(side.tokens.astype(np.int64), device), to_device(positions(side.lengths), device)
        keys = to_device(token_keys(noise, offset, len(ids)), device) if noise and is_hashed(device) else None
        return cls(ids, places, offset, noise, keys)


@dataclass(frozen=True)
class Batch:
    source: Tokens
    target: Tokens  # the decoder's input: the labels shifted right, behind a start token
    labels: Tensor  # [target tokens]
    encoder_spans: Spans
    decoder_spans: Spans
    cross_spans: Spans
    objective: Objective
    tally: Tensor  # the loss adds this rank's share of the negative log-likelihood, and of the right guesses
    is_filler: bool = False

    @classmethod
    def of(
        cls,
        micro: MicroBatch,
        spans: SpanBuilder,
        noise: tuple[int, int] | None = None,
        objective: Objective = LIKELIHOOD,
    ) -> Self:
        source, target = micro.examples.source, micro.examples.target
        shifted = np.roll(target.tokens, 1)
        shifted[target.starts] = BOS
        between = spans.plan(micro.examples.lengths)
        return cls(
            source=Tokens.of(source, spans.device, micro.source_offset, noise),
            target=Tokens.of(Sentences(shifted, target.lengths), spans.device, micro.target_offset, noise),
            labels=to_device(target.tokens.astype(np.int64), spans.device),
            encoder_spans=between(0, 0, False),
            decoder_spans=between(1, 1, True),
            cross_spans=between(1, 0, False),
            objective=objective,
            tally=torch.zeros(2, device=spans.device),
            is_filler=micro.is_filler,
        )
