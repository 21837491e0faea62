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
    """Project `x` [tokens, d_model] to the vocabulary, and return the loss against `labels` [tokens].

    The result is four fp32 sums over the tokens, on every tensor rank: the loss; and with no gradient, the divergence,
    the negative log-likelihood and the right guesses.

    Only the tokens that `is_real` marks count, and each as much as its entry in `weights`, if those are given.
    """
    if is_real is not None:  # with a state of zeros and a label that no rank has, most of the sums leave a token out
        x = x.where(is_real[:, None], 0)
        labels = labels.where(is_real, -1)
    arguments = (labels, weights, smoothing, z_loss, mixed, vocabulary, torch.is_grad_enabled())
    return _FusedLoss.apply(copy_to_group(x, vocabulary.group), vocabulary.weight, vocabulary.bias, arguments)


def label_log_probabilities(vocabulary: VocabParallelEmbedding, x: Tensor, labels: Tensor) -> Tensor:
    """Return each label's log-probability, with no gradient: [tokens, d_model] and [tokens] -> fp32 [tokens]."""
    chunks = zip(x.split(LOSS_CHUNK_TOKENS), labels[:, None].split(LOSS_CHUNK_TOKENS), strict=True)
    return torch.cat([log_probabilities(vocabulary, part).gather(1, wanted)[:, 0] for part, wanted in chunks])


def chunk_size(tokens: int, most: int) -> int:
    """Return the size that divides the tokens into the fewest even chunks of about `most` tokens or fewer."""
    chunks = -(-tokens // max(most, LOSS_CHUNK_TOKENS))
    return -(-tokens // (chunks * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE


def log_normalisers(vocabulary: VocabParallelEmbedding, logits: Tensor) -> Tensor:
    """Return each token's logsumexp over all classes, [tokens], from the logits of this rank's classes."""
    return over_the_group(vocabulary.group, *vocabulary.backend.log_sum_exp(logits, vocabulary.real_rows))[0]


def over_the_group(group: Group, normalisers: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's logsumexp and largest logit over all classes, from those over this rank's classes."""
    if group.size == 1:
        return normalisers, peaks
    peaks = group.max_(peaks)
    return peaks + group.sum_((normalisers - peaks).exp()).log(), peaks


def zero_gradient(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return zeros in which to sum a parameter's gradient, or None if it is absent or frozen."""
    if parameter is None or not parameter.requires_grad:
        return None
    return torch.zeros_like(parameter, dtype=dtype)


def slope_of_cap(logits: Tensor, cap: float | None) -> Tensor | None:
    """Return the derivative of each capped logit by what it was before, or None if there is no cap."""
    return 1 - (logits / cap).square() if cap else None


class _FusedLoss(torch.autograd.Function):
    """The loss of `fused_cross_entropy`. Its forward pass makes the gradients, and its backward pass scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple) -> tuple[Tensor, ...]:
        """Return the sums of `fused_cross_entropy`, and save the loss's gradients for `x`, `weight` and `bias`."""
        labels, weights, smoothing, z_loss, mixed, vocabulary, learn = arguments
        backend = vocabulary.backend
        group = vocabulary.group
        real = vocabulary.real_rows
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
        chunk = chunk_size(len(x), backend.loss_chunk_logits // len(weight))

        # mean(z) is linear in x and in the matrix, so without a cap neither it nor its gradients need the logits.
        share = mixed.cross_entropy_weight if mixed else 1.0
        uniform = share * smoothing / vocabulary.size  # the weight of every class in the smoothed target
        linear_uniform = 0.0 if vocabulary.cap else uniform
        capped_sums = []  # of each chunk's logits
        pull = share * (1 - smoothing)  # the label's further weight
        x_sum = weighted(x).sum(0, dtype=exact)
        weight_sum = weight[:real].sum(0, dtype=exact)
        grad_weight = zero_gradient(weight, exact) if learn else None
        grad_bias = zero_gradient(bias, exact) if learn else None
        grad_x = []
        by_token = []  # for each chunk, [3, tokens]: the log-normalisers, the largest logits and the labels' logits
        divergence = x_sum.new_zeros(())
        own_labels = rows.where(here, -1)
        for start in range(0, len(x), chunk):
            span = slice(start, start + chunk)
            part = x[span]
            row = rows[span]
            logits = vocabulary.capped(backend.linear(part, weight, bias))
            slope = slope_of_cap(logits, vocabulary.cap)
            if vocabulary.cap:
                capped_sums.append(weighted(logits[:, :real].sum(1, dtype=exact) * counted[span], span).sum())
            normaliser, peak = over_the_group(group, *backend.log_sum_exp(logits, real))
            by_token.append(torch.stack([normaliser, peak, logits.gather(1, row[:, None])[:, 0].to(exact)]))
            if mixed:
                value, gradient = mixed.divergence(logits[:, :real], normaliser, span)
                divergence += value
            if learn:
                scale = (share + 2 * z_loss * normaliser) * counted[span]
                logits = backend.softmax_gradient(logits, real, normaliser, scale, own_labels[span], pull)
                if vocabulary.cap:
                    logits[:, :real] -= uniform * counted[span, None]
                logits = weighted(logits, span)
                if mixed:
                    logits[:, :real].add_(gradient, alpha=mixed.weight)
                if slope is not None:
                    logits *= slope
                grad_x.append(backend.linear(logits, weight.T))
                if grad_weight is not None:
                    backend.add_outer_products_(grad_weight, logits, part)
                if grad_bias is not None:
                    grad_bias += logits.sum(0, dtype=exact)
            del logits, slope  # before the next chunk's are made
        if grad_weight is not None:
            grad_weight[:real] -= linear_uniform * x_sum
        if grad_bias is not None:
            grad_bias[:real] -= linear_uniform * count
        if learn:
            of_smoothing = weighted((linear_uniform * weight_sum).expand(len(x), -1))
            ctx.save_for_backward(torch.cat(grad_x) - of_smoothing, grad_weight, grad_bias)
        ctx.dtype = x.dtype

        # Sum over the tokens, and then over the tensor ranks, each of which has only some of the classes.
        normalisers, peaks, label_logits = torch.cat(by_token, 1)
        normalisers = normalisers * counted
        linear_sum = x_sum.dot(weight_sum) + (0 if bias is None else count * bias[:real].sum(dtype=exact))
        partial_sums = [
            weighted(label_logits.where(here, 0)).sum(),
            torch.stack(capped_sums).sum() if vocabulary.cap else linear_sum,
            weighted(here & (label_logits == peaks)).sum(dtype=exact),
        ]
        label_logit, logit_sum, right = group.sum_(torch.stack(partial_sums))
        normaliser = weighted(normalisers).sum()
        loss = (
            share * normaliser
            + z_loss * weighted(normalisers).dot(normalisers)
            - (pull * label_logit + uniform * logit_sum)
        )
        if mixed:
            loss = loss + mixed.weight * divergence
        measures = (divergence, normaliser - label_logit, right.clone())
        ctx.mark_non_differentiable(*measures)
        return loss, *measures

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """Return the saved gradients, multiplied in place by that of the loss."""
        gradients = [None if saved is None else saved.mul_(grad).to(ctx.dtype) for saved in ctx.saved_tensors]
        return *gradients, None
