"""The output projection and label-smoothed cross-entropy as one operation, a chunk of tokens at a time.

The logits of a whole micro-batch never exist: each chunk's gradients are made at once, while its logits are at
hand. With smoothing e over V classes, a token's loss is `logsumexp(z) - (1 - e) z[label] - e mean(z)`, plus any
z-loss, `c logsumexp(z)^2`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyheads.model.compiling import compiled
from manyheads.model.costs import LOSS_CHUNK_LOGITS, LOSS_CHUNK_TOKENS
from manyheads.parallel.grid import Group
from manyheads.parallel.tensor import SplitVocabulary, fan_out, log_probabilities

_LOG2_E = math.log2(math.e)


class Objective(NamedTuple):
    smoothing: float = 0.0
    z_loss: float = 0.0


LIKELIHOOD = Objective()


def summed_loss(vocabulary: SplitVocabulary, x: Tensor, labels: Tensor, objective: Objective, tally: Tensor) -> Tensor:
    """[tokens, d_model] and [tokens] -> the fp32 sum of the tokens' losses, on every tensor rank."""
    x = fan_out(x, vocabulary.group)
    return _FusedLoss.apply(x, vocabulary.weight, (labels, objective, tally, vocabulary, torch.is_grad_enabled()))


def label_log_probabilities(vocabulary: SplitVocabulary, x: Tensor, labels: Tensor) -> Tensor:
    """[tokens, d_model] and [tokens] -> fp32 [tokens], with no gradient."""
    chunks = zip(x.split(LOSS_CHUNK_TOKENS), labels[:, None].split(LOSS_CHUNK_TOKENS), strict=True)
    return torch.cat([log_probabilities(vocabulary, part).gather(1, wanted)[:, 0] for part, wanted in chunks])


def _softmax(
    logits: Tensor, row: Tensor, is_here: Tensor, real: int, group: Group, objective: Objective, learn: bool
) -> tuple[Tensor, Tensor]:
    """What the loss needs to know of each token, and if `learn` the gradient of the logits, which it overwrites."""
    z = logits.to(is_here.dtype)
    label_logit = z.gather(1, row)
    z[:, real:] = -torch.inf
    peak = group.max_(z.amax(1, keepdim=True))
    torch.add(peak * -_LOG2_E, z, alpha=_LOG2_E, out=z).exp2_()  # exp(z - peak), in half the time of `exp`
    total = group.sum_(z.sum(1, keepdim=True))
    normaliser = peak + total.log()
    measures = torch.cat([normaliser, normaliser**2, label_logit * is_here, (label_logit == peak) * is_here], 1)
    if not learn:
        return measures, logits
    z.mul_((1 + 2 * objective.z_loss * normaliser) / total)
    return measures, z.scatter_add_(1, row, is_here * (objective.smoothing - 1)).to(logits.dtype)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, given: tuple) -> Tensor:
        labels, objective, tally, vocabulary, learn = given
        smoothing, z_loss = objective
        group, real = vocabulary.group, vocabulary.real_rows
        exact = torch.promote_types(x.dtype, torch.float32)
        rows, here = vocabulary.locate(labels[:, None])
        chunk = max(LOSS_CHUNK_LOGITS[x.device.type] // len(weight), LOSS_CHUNK_TOKENS)
        chunks = -(-len(x) // chunk)

        # mean(z) is linear in x and in the matrix, so neither it nor its gradients need the logits.
        uniform = smoothing / vocabulary.size
        x_sum, weight_sum = x.sum(0, dtype=exact), weight[:real].sum(0, dtype=exact)
        grad_weight = weight.new_zeros(weight.shape if learn else 0, dtype=exact)
        grad_x, by_token = [], []
        for part, row, is_here in zip(*(t.tensor_split(chunks) for t in (x, rows, here.to(exact))), strict=True):
            measures, grad_z = compiled(_softmax)(part @ weight.T, row, is_here, real, group, objective, learn)
            by_token.append(measures)
            if learn:
                grad_x.append(grad_z @ weight)
                if x.dtype == exact:
                    grad_weight.addmm_(grad_z.T, part)
                else:
                    grad_weight += grad_z.T @ part
        if learn:
            grad_weight[:real] -= uniform * x_sum
            ctx.save_for_backward(torch.cat(grad_x) - uniform * weight_sum, grad_weight)
        ctx.dtype = x.dtype
        normalisers, squares, label_logits, right = torch.cat(by_token).sum(0)
        tally += torch.stack([normalisers / group.size - label_logits, right])
        credit = (1 - smoothing) * label_logits + uniform * x_sum.dot(weight_sum)
        return normalisers + z_loss * squares - group.sum_(credit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *((saved * grad).to(ctx.dtype) for saved in ctx.saved_tensors), None
