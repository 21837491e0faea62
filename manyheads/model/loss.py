"""The output projection and label-smoothed cross-entropy as one operation, a chunk of tokens at a time.

The logits of a whole micro-batch never exist: each chunk's gradients are made at once, while its logits are at
hand. With smoothing e over V classes, a token's loss is `logsumexp(z) - (1 - e) z[label] - e mean(z)`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from manyheads.parallel.tensor import SplitVocabulary, fan_out

# Logits in a chunk: on a CPU few enough for its cache, on a GPU enough to fill it.
_CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 27}
_LOG2_E = math.log2(math.e)
_FEWEST_CHUNK_TOKENS = 256  # each chunk reads the whole matrix


def summed_loss(vocabulary: SplitVocabulary, x: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """[tokens, d_model] and [tokens] -> the fp32 sum of the tokens' losses, on every tensor rank."""
    x = fan_out(x, vocabulary.group)
    return _FusedLoss.apply(x, vocabulary.weight, labels, smoothing, vocabulary, torch.is_grad_enabled())


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, smoothing: float, vocabulary: SplitVocabulary, learn: bool
    ) -> Tensor:
        group, real = vocabulary.group, vocabulary.real_rows
        exact = torch.promote_types(x.dtype, torch.float32)
        rows, here = vocabulary.locate(labels[:, None])
        label_weights = here.to(exact) * (1 - smoothing)
        chunk = max(_CHUNK_LOGITS.get(x.device.type, 1 << 27) // len(weight), _FEWEST_CHUNK_TOKENS)
        chunks = -(-len(x) // chunk)

        # mean(z) is linear in x and in the matrix, so neither it nor its gradients need the logits.
        uniform = smoothing / vocabulary.size
        x_sum, weight_sum = x.sum(0, dtype=exact), weight[:real].sum(0, dtype=exact)
        credit = uniform * x_sum.dot(weight_sum)
        normalisers = torch.zeros_like(credit)
        grad_x = []
        grad_weight = weight.new_zeros(weight.shape if learn else 0, dtype=exact)
        for part, row, label_weight in zip(*(t.tensor_split(chunks) for t in (x, rows, label_weights)), strict=True):
            z = (part @ weight.T).to(exact)
            credit += (z.gather(1, row) * label_weight).sum()
            z[:, real:] = -torch.inf
            peak = group.max_(z.amax(1, keepdim=True))
            torch.add(peak * -_LOG2_E, z, alpha=_LOG2_E, out=z).exp2_()  # exp(z - peak), in half the time of `exp`
            total = group.sum_(z.sum(1, keepdim=True))
            normalisers += (peak + total.log()).sum()
            if learn:
                grad_z = z.div_(total).scatter_add_(1, row, -label_weight).to(x.dtype)
                grad_x.append(grad_z @ weight)
                if x.dtype == exact:
                    grad_weight.addmm_(grad_z.T, part)
                else:
                    grad_weight += grad_z.T @ part
        if learn:
            grad_weight[:real] -= uniform * x_sum
            ctx.save_for_backward(torch.cat(grad_x) - uniform * weight_sum, grad_weight)
        ctx.dtype = x.dtype
        return normalisers - group.sum_(credit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *((saved * grad).to(ctx.dtype) for saved in ctx.saved_tensors), None, None, None, None
