"""The loss's interface, and the paper's label-smoothed cross-entropy (section 5.4)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.config.choice import Configurable
from manyheads.config.schema import Config, Precision, TrainConfig
from manyheads.data.examples import Examples
from manyheads.errors import UserError
from manyheads.model.aux_losses import AuxLoss, TakesAuxLosses
from manyheads.model.losses.fused import Mixed, fused_cross_entropy
from manyheads.parallel.grid import Grid
from manyheads.parallel.tensor import VocabParallelEmbedding, copy_to_group

_TAKEN = (
    "loss",
    "accuracy",
    "perplexity",
    "log_perplexity",
    "grad_norm",
    "lr",
    "tokens",
    "epoch",
    "skipped",
    "loss_scale",
)


@dataclass(frozen=True)
class Output(TakesAuxLosses):
    """The end of the model, for one micro-batch. Everything here is the same on every tensor rank."""

    states: Tensor  # [labels, d_model]: the input of the output projection
    labels: Tensor  # [labels]
    vocabulary: VocabParallelEmbedding
    examples: Examples  # on the host

    @property
    def count(self) -> int:
        return self.labels.shape[0]

    def add_loss(self, name: str, values: Tensor, weight: float = 1.0) -> None:
        if name in _TAKEN:
            raise UserError(f"the trainer logs train/{name} itself, so give your value another name")
        super().add_loss(name, values, weight)

    def cross_entropy(self, label_smoothing: float = 0.0, z_loss: float = 0.0, mixed: Mixed | None = None) -> Tensor:
        """Summed over the labels. It never holds all the logits at once."""
        given = (self.vocabulary, self.states, self.labels, label_smoothing, z_loss, mixed, self.is_real)
        loss, divergence, *measures = fused_cross_entropy(*given)
        self._measured(*measures)
        if mixed and self.aux_losses is not None:
            self.aux_losses.append(AuxLoss("divergence", divergence, 0))
        return loss

    def logits(self) -> Tensor:
        """[labels, vocabulary], in at least fp32. They take far more memory than `cross_entropy` does."""
        logits = all_logits(self.vocabulary, self.states)
        labels = self.labels if self.is_real is None else self.labels.where(self.is_real, -1)
        right = (logits.argmax(1) == labels).sum()
        self._measured(F.cross_entropy(logits.detach(), labels, ignore_index=-1, reduction="sum"), right)
        return logits

    def _measured(self, negative_log_likelihood: Tensor, right: Tensor) -> None:
        if self.aux_losses is not None and not any(term.name == "log_perplexity" for term in self.aux_losses):
            self.aux_losses.extend(
                [AuxLoss("log_perplexity", negative_log_likelihood, 0), AuxLoss("accuracy", right, 0)]
            )


def all_logits(vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    logits = vocabulary.gather(vocabulary.logits(copy_to_group(x, vocabulary.group)))
    return logits[:, : vocabulary.size].to(torch.promote_types(logits.dtype, torch.float32))


class Loss(Configurable):
    copies: ClassVar[int] = 1  # of each example, one after another, each with its own dropout
    # A class declared with `captures=True` promises that it can be replayed from a CUDA graph: it reads nothing on
    # the host that changes between batches, and counts only the labels that `output.is_real` marks.
    captures = False

    def __init_subclass__(cls, captures: bool = False) -> None:
        cls.captures = captures

    def __init__(self, config: TrainConfig, settings: Any = None) -> None:
        self.config, self.settings = config, settings

    def check(self, config: Config) -> None:
        """Raise a `UserError` if the run does not suit this loss. It is called before a job is queued."""

    @property
    def fingerprint(self) -> str:
        """Of its teacher's weights. Checkpoints record it, so that the teacher may move but not change."""
        return ""

    def teacher(self) -> Any:
        """The `Description` of a second model that the last stage runs without gradients, for the planner."""

    def start(self, grid: Grid, precision: Precision) -> None:
        """Called once, on the ranks that will compute the loss."""

    def __call__(self, output: Output) -> Tensor:
        """The loss summed over the micro-batch's labels. The trainer divides it by the labels of the whole step."""
        raise NotImplementedError


class CrossEntropy(Loss, captures=True):
    def __call__(self, output: Output) -> Tensor:
        return output.cross_entropy(self.config.label_smoothing, self.config.z_loss)
