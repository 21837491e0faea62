"""Which source tokens each target token came from, as a model's cross-attention shows it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.config.model import LayerSpec, ModelConfig
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.base import Frame
from manyheads.model.cross_attention_weights import read_cross_attention
from manyheads.model.inference import Inference

_COVERAGE_POWER = 4


class Attended(NamedTuple):
    """One pair as a model has read it, without the tokens that frame its sides."""

    weights: np.ndarray  # [target tokens, source tokens]. What a row lacks of 1 went to no token of the text
    log_probabilities: np.ndarray  # [target tokens]


def attended(models: Sequence[Inference], examples: Examples, frames: tuple[Frame, Frame]) -> list[Attended]:
    """Run one batch of pairs through each model, and return the means of their weights and of their probabilities."""
    by_model = []
    log_probabilities = []
    for model in models:
        read = partial(_of_guided_head if model.model.config.guided_alignment else _of_all_heads, model.model.config)
        weights, of_labels = read_cross_attention(model, model.batch(MicroBatch(examples)), read)
        by_model.append([of_pair / of_pair.sum(1, keepdims=True).clip(1e-30) for of_pair in weights])
        log_probabilities.append(of_labels)
    mean = torch.stack(log_probabilities).logsumexp(0).cpu().numpy() - math.log(len(models))
    source, target = (slice(len(frame.before), -len(frame.end) or None) for frame in frames)
    by_pair = zip(zip(*by_model, strict=True), np.split(mean, examples.target.starts[1:]), strict=True)
    return [Attended(np.mean(weights, axis=0)[target, source], values[target]) for weights, values in by_pair]


def _as_inputs(weights: Tensor) -> Tensor:
    """Return weights [..., target, source] with each label's row from the next place, where that token is the input."""
    return weights.roll(-1, -2)


def _of_guided_head(_config: ModelConfig, layer: LayerSpec, first_head: int, weights: Tensor) -> Tensor:
    """Return the weights of the head that was taught alignments, if it is among these heads, and otherwise zeros."""
    return _as_inputs(weights[0]) if layer.is_guided and first_head == 0 else torch.zeros_like(weights[0])


def _of_all_heads(config: ModelConfig, layer: LayerSpec, _first_head: int, weights: Tensor) -> Tensor:
    """Return the sum of these heads' weights, in which a head counts the more, the more it acts as an aligner.

    An aligner attends sharply to each source token at some point. Heads in the lower half of a decoder mostly look at
    the source of the token that they are given, and those above at the source of the token that they predict.
    """
    coverage = weights.amax(1).mean(1)
    total = (weights * coverage[:, None, None] ** _COVERAGE_POWER).sum(0)
    return _as_inputs(total) if 2 * layer.number + 1 < config.decoder_layers else total
