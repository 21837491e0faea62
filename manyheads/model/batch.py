"""A micro-batch as tensors. Tokens are packed end to end: only attention knows where sentences start."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from manyheads.data.examples import Sentences, positions
from manyheads.data.stream import MicroBatch
from manyheads.data.tokenizer import BOS
from manyheads.model.spans import SpanBuilder, Spans, to_device


@dataclass(frozen=True)
class Tokens:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: places within sentences
    offset: int = 0  # tokens before these in the step's whole batch
    noise: tuple[int, int] | None = None  # the seed and step that dropout draws from; none turns it off

    @classmethod
    def of(cls, side: Sentences, device: torch.device, offset: int = 0, noise: tuple[int, int] | None = None) -> Self:
        return cls(
            to_device(side.tokens.astype(np.int64), device), to_device(positions(side.lengths), device), offset, noise
        )


@dataclass(frozen=True)
class Batch:
    source: Tokens
    target: Tokens  # the decoder's input: the labels shifted right, behind a start token
    labels: Tensor  # [target tokens]
    encoder_spans: Spans
    decoder_spans: Spans
    cross_spans: Spans
    label_smoothing: float = 0.0
    is_filler: bool = False

    @classmethod
    def of(
        cls, micro: MicroBatch, spans: SpanBuilder, noise: tuple[int, int] | None = None, label_smoothing: float = 0.0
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
            label_smoothing=label_smoothing,
            is_filler=micro.is_filler,
        )
