"""The loss's work on a chunk of logits, in plain torch. Each function is written for a compiler to fuse."""

from typing import Protocol

import torch
from torch import Tensor


class Summing(Protocol):
    """The ranks that each have some of the classes."""

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace the tensor with its sum over the ranks, and return it."""


def _without_padding(logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the logits in at least fp32, with -inf from column `classes` on, and the columns' numbers.

    Comparisons with the columns' numbers fuse into one kernel, where a slice or a scatter would write fp32 out.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).where(columns < classes, -torch.inf), columns


def log_sum_exp(logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp of each row's first `classes` logits, in at least fp32, and the largest of them."""
    z, _ = _without_padding(logits, classes)
    return z.logsumexp(1), z.amax(1)


def softmax_gradient(
    logits: Tensor, classes: int, normalisers: Tensor, scales: Tensor, labels: Tensor, pull: float
) -> Tensor:
    """Return the loss's gradient for the logits: `scale * exp(logit - normaliser)`, less `pull` at each row's label."""
    z, columns = _without_padding(logits, classes)
    z.sub_(normalisers[:, None]).exp_().mul_(scales[:, None])
    return torch.where(columns == labels[:, None], z - pull, z).to(logits.dtype)


def pair_divergence(logits: Tensor, normalisers: Tensor, group: Summing) -> tuple[Tensor, Tensor]:
    """Return KL(p, q) + KL(q, p), summed over each even row p and the row q after it, and its gradient.

    The gradient for p's logits is `p (1 + log p - log q - KL(p, q)) - q`.
    """
    log_p = (logits - normalisers[:, None]).unflatten(0, (-1, 2))
    p = log_p.exp()
    weighted = log_p.sub_(log_p.flip(1)).mul_(p)
    divergences = group.sum_(weighted.sum(2, keepdim=True))
    return divergences.sum(), weighted.addcmul_(p, 1 - divergences).sub_(p.flip(1)).flatten(0, 1)
