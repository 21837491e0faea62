"""The output projection and label-smoothed cross-entropy as one operation, a chunk of tokens at a time.

The logits of a whole micro-batch never exist: each chunk's gradients are made at once, while its logits are at
hand. With smoothing e over V classes, a token's loss is `logsumexp(z) - (1 - e) z[label] - e mean(z)`, plus any
z-loss, `c logsumexp(z)^2`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyheads.backends.gpus import LOSS_CHUNK_TOKENS
from manyheads.parallel.group import Group
from manyheads.parallel.tensor import VocabParallelEmbedding, copy_to_group, log_probabilities

_CHUNK_MULTIPLE = 64  # tokens: products are fastest on round sizes


class Mixed(NamedTuple):
    """A divergence from another distribution, which is added to the cross-entropy while the logits are at hand."""

    # From a chunk's logits for this rank's real classes, their log-normalisers, and where its tokens lie among all:
    # the divergence summed over those tokens and all classes, and its gradient. A chunk's length is even, if theirs is.
    divergence: Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor]]
    weight: float
    cross_entropy_weight: float = 1.0


def fused_cross_entropy(
    vocabulary: VocabParallelEmbedding,
    x: Tensor,
    labels: Tensor,
    smoothing: float,
    z_loss: float,
    mixed: Mixed | None = None,
    is_real: Tensor | None = None,
    weights: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """[tokens, d_model] and [tokens] -> fp32 sums over the tokens, on every tensor rank: the loss; and with no
    gradient, the divergence, the negative log-likelihood and the right guesses.

    Only the tokens that `is_real` marks count, and each as much as its entry in `weights`, if those are given.
    """
    if is_real is not None:  # with a state of zeros and a label that no rank has, most of the sums leave a token out
        x = x.where(is_real[:, None], 0)
        labels = labels.where(is_real, -1)
    given = (labels, weights, smoothing, z_loss, mixed, vocabulary, torch.is_grad_enabled())
    return _FusedLoss.apply(copy_to_group(x, vocabulary.group), vocabulary.weight, vocabulary.bias, given)


def label_log_probabilities(vocabulary: VocabParallelEmbedding, x: Tensor, labels: Tensor) -> Tensor:
    """[tokens, d_model] and [tokens] -> fp32 [tokens], with no gradient."""
    chunks = zip(x.split(LOSS_CHUNK_TOKENS), labels[:, None].split(LOSS_CHUNK_TOKENS), strict=True)
    return torch.cat([log_probabilities(vocabulary, part).gather(1, wanted)[:, 0] for part, wanted in chunks])


def _chunk_size(tokens: int, most: int) -> int:
    """Of the fewest chunks of about `most` tokens or fewer, as even as can be."""
    chunks = -(-tokens // max(most, LOSS_CHUNK_TOKENS))
    return -(-tokens // (chunks * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE


def log_normalisers(vocabulary: VocabParallelEmbedding, logits: Tensor) -> Tensor:
    """Over all classes, from the logits of this rank's."""
    return _over_the_group(vocabulary.group, *vocabulary.backend.log_sum_exp(logits, vocabulary.real_rows))[0]


def _over_the_group(group: Group, normalisers: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """From those of this rank's classes to those of all."""
    if group.size == 1:
        return normalisers, peaks
    peaks = group.max_(peaks)
    return peaks + group.sum_((normalisers - peaks).exp()).log(), peaks


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, given: tuple) -> tuple[Tensor, ...]:
        labels, weights, smoothing, z_loss, mixed, vocabulary, learn = given
        backend, group, real = vocabulary.backend, vocabulary.group, vocabulary.real_rows
        exact = torch.promote_types(x.dtype, torch.float32)
        rows, here = vocabulary.locate(labels)
        counted = (labels >= 0).to(exact)

        def weighted(values: Tensor, span: slice = slice(None)) -> Tensor:
            """Multiply each token's value, or its row of values, by its label's weight."""
            if weights is None:
                return values
            factors = weights[span, None] if values.ndim > 1 else weights[span]
            return (values * factors).to(values.dtype if values.is_floating_point() else exact)

        count = weighted(counted).sum()
        chunk = _chunk_size(len(x), backend.loss_chunk_logits // len(weight))

        # mean(z) is linear in x and in the matrix, so neither it nor its gradients need the logits.
        share = mixed.cross_entropy_weight if mixed else 1.0
        uniform, pull = share * smoothing / vocabulary.size, share * (1 - smoothing)
        x_sum, weight_sum = weighted(x).sum(0, dtype=exact), weight[:real].sum(0, dtype=exact)
        grad_weight, grad_bias = (
            torch.zeros_like(each, dtype=exact) if learn and each is not None and each.requires_grad else None
            for each in (weight, bias)
        )
        grad_x, by_token, divergence, own_labels = [], [], x_sum.new_zeros(()), rows.where(here, -1)
        for span in (slice(start, start + chunk) for start in range(0, len(x), chunk)):
            part, row = x[span], rows[span]
            logits = backend.linear(part, weight, bias)
            normaliser, peak = _over_the_group(group, *backend.log_sum_exp(logits, real))
            by_token.append(torch.stack([normaliser, peak, logits.gather(1, row[:, None])[:, 0].to(exact)]))
            if mixed:
                value, gradient = mixed.divergence(logits[:, :real], normaliser, span)
                divergence += value
            if learn:
                scale = (share + 2 * z_loss * normaliser) * counted[span]
                logits = backend.softmax_gradient(logits, real, normaliser, scale, own_labels[span], pull)
                logits = weighted(logits, span)
                if mixed:
                    logits[:, :real].add_(gradient, alpha=mixed.weight)
                grad_x.append(backend.linear(logits, weight.T))
                if grad_weight is not None:
                    backend.add_outer_products_(grad_weight, logits, part)
                if grad_bias is not None:
                    grad_bias += logits.sum(0, dtype=exact)
            del logits  # before the next chunk's are made
        if grad_weight is not None:
            grad_weight[:real] -= uniform * x_sum
        if grad_bias is not None:
            grad_bias[:real] -= uniform * count
        if learn:
            of_smoothing = weighted((uniform * weight_sum).expand(len(x), -1))
            ctx.save_for_backward(torch.cat(grad_x) - of_smoothing, grad_weight, grad_bias)
        ctx.dtype = x.dtype
        normalisers, peaks, label_logits = torch.cat(by_token, 1)
        normalisers = normalisers * counted
        own = [
            weighted(label_logits.where(here, 0)).sum(),
            x_sum.dot(weight_sum) + (0 if bias is None else count * bias[:real].sum(dtype=exact)),
            weighted(here & (label_logits == peaks)).sum(dtype=exact),
        ]
        (label_logit, logit_sum, right), normaliser = group.sum_(torch.stack(own)), weighted(normalisers).sum()
        loss = (
            share * normaliser
            + z_loss * weighted(normalisers).dot(normalisers)
            - (pull * label_logit + uniform * logit_sum)
        )
        loss = loss + mixed.weight * divergence if mixed else loss
        ctx.mark_non_differentiable(*(measures := (divergence, normaliser - label_logit, right.clone())))
        return loss, *measures

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved.mul_(grad).to(ctx.dtype) for saved in ctx.saved_tensors), None
