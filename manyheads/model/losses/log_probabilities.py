"""Each label's log-probability with its gradient, for losses that weigh the labels only once they know them all.

The logits exist a chunk at a time, and are computed again in the backward pass. Tensor ranks exchange only a few
numbers for each token.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from manyheads.model.losses.fused import chunk_size, over_the_group, slope_of_cap, zero_gradient
from manyheads.parallel.tensor import VocabParallelEmbedding, copy_to_group


def learning_log_probabilities(
    vocabulary: VocabParallelEmbedding, x: Tensor, labels: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Project `x` [tokens, d_model], and return each label's log-probability and whether it is the likeliest."""
    arguments = (labels, temperature, vocabulary)
    return _LogProbabilities.apply(copy_to_group(x, vocabulary.group), vocabulary.weight, vocabulary.bias, arguments)


def _chunks(
    vocabulary: VocabParallelEmbedding, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's place among the tokens, and its logits for this rank's classes."""
    size = chunk_size(len(x), vocabulary.backend.loss_chunk_logits // len(weight))
    for start in range(0, len(x), size):
        span = slice(start, start + size)
        yield span, vocabulary.capped(vocabulary.backend.linear(x[span], weight, bias))


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


class _LogProbabilities(torch.autograd.Function):
    """The function of `learning_log_probabilities`. It keeps each token's state and its log-normaliser."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple) -> tuple[Tensor, Tensor]:
        labels, temperature, vocabulary = arguments
        rows, here = vocabulary.locate(labels)
        by_token = []
        for span, logits in _chunks(vocabulary, x, weight, bias):
            logits = _tempered(logits, temperature)
            own = vocabulary.backend.log_sum_exp(logits, vocabulary.real_rows)
            normalisers, peaks = over_the_group(vocabulary.group, *own)
            label_logits = logits.gather(1, rows[span, None])[:, 0].to(normalisers.dtype)
            by_token.append(torch.stack([normalisers, peaks, label_logits]))
        normalisers, peaks, label_logits = torch.cat(by_token, 1)
        label_logits = vocabulary.group.sum_(label_logits.where(here, 0))
        is_likeliest = label_logits == peaks
        ctx.save_for_backward(x, weight, bias, normalisers)
        ctx.arguments = arguments
        ctx.mark_non_differentiable(is_likeliest)
        return label_logits - normalisers, is_likeliest

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients. A token's own factor goes on its state, which is far shorter than its logits."""
        x, weight, bias, normalisers = ctx.saved_tensors
        labels, temperature, vocabulary = ctx.arguments
        backend = vocabulary.backend
        rows, here = vocabulary.locate(labels)
        own_labels = rows.where(here, -1)
        factors = -grad[:, None] / temperature
        ones = torch.ones_like(normalisers)
        grad_weight = zero_gradient(weight, normalisers.dtype)
        grad_bias = zero_gradient(bias, normalisers.dtype)
        grad_x = torch.empty_like(x)
        for span, logits in _chunks(vocabulary, x, weight, bias):
            slope = slope_of_cap(logits, vocabulary.cap)
            errors = backend.softmax_gradient(
                _tempered(logits, temperature), vocabulary.real_rows, normalisers[span], ones[span], own_labels[span], 1
            )
            if slope is not None:
                errors *= slope
            grad_x[span] = backend.linear(errors, weight.T) * factors[span]
            if grad_weight is not None:
                backend.add_outer_products_(grad_weight, errors, (x[span] * factors[span]).to(x.dtype))
            if grad_bias is not None:
                grad_bias += (errors * factors[span]).sum(0)
        return grad_x, *(None if total is None else total.to(x.dtype) for total in (grad_weight, grad_bias)), None
