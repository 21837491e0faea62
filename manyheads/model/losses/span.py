"""The loss of question answering, whose softmax is over an example's tokens. That task says how its labels lie."""

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.model.losses.base import Loss, Output, all_logits


def span_loss(output: Output, label_smoothing: float = 0.0, z_loss: float = 0.0) -> Tensor:
    """An example's is the mean of its start's and its end's, and counts once for each of its labels."""
    labels, logits = output.examples.target, all_logits(output.vocabulary, output.states)
    sizes, last = labels.lengths, labels.starts + labels.lengths - 1
    places = np.minimum(labels.starts[:, None] + np.arange(sizes.max()), last[:, None])
    is_token = np.arange(sizes.max()) < np.maximum(sizes - 2, 1)[:, None]
    places, is_token, answers, weights = (
        to_device(x, logits.device) for x in (places, is_token, np.maximum(last[:, None] - [1, 0], 0), sizes / 2)
    )
    by_example, is_token = logits[places], is_token[..., None]  # [examples, tokens, 2]
    totals = by_example.where(is_token, -torch.inf).logsumexp(1)
    wanted = logits.gather(0, answers).lerp(by_example.where(is_token, 0).sum(1) / is_token.sum(1), label_smoothing)
    return ((totals - wanted + z_loss * totals.square()).sum(1) * weights.to(logits.dtype)).sum()


class SpanLoss(Loss):
    @classmethod
    def check(cls, config: Config) -> None:
        if config.task.cls.head().name != "QuestionAnswering":
            raise UserError(f"train.loss=span is not for task={config.task}")

    def __call__(self, output: Output) -> Tensor:
        return span_loss(output, self.config.label_smoothing, self.config.z_loss)
