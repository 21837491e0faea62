"""The loss's interface, and the paper's label-smoothed cross-entropy (section 5.4)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from manyheads.backends.arrays import to_device
from manyheads.backends.gpus import LOSS_CHUNK_TOKENS
from manyheads.config.choice import Configurable
from manyheads.config.train import Precision, TrainConfig
from manyheads.data.examples import LABEL_WEIGHTS, Examples
from manyheads.errors import UserError
from manyheads.model.aux_losses import AuxLoss, TakesAuxLosses
from manyheads.model.losses.fused import Mixed, fused_cross_entropy
from manyheads.parallel.grid import Grid
from manyheads.parallel.tensor import VocabParallelEmbedding, copy_to_group

if TYPE_CHECKING:
    from manyheads.model.description import Description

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
        """Return the cross-entropy summed over the labels, each by its weight. It never holds all the logits."""
        weights = self.label_weights
        if mixed and weights is not None:
            raise UserError("this loss does not take examples that have label weights")
        loss, divergence, *measures = fused_cross_entropy(
            self.vocabulary, self.states, self.labels, label_smoothing, z_loss, mixed, self.is_real, weights
        )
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

    def label_log_probabilities(self) -> Tensor:
        """Return each label's log-probability [labels], with its gradient. It holds the logits of a chunk at a time."""

        def of_chunk(states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            logits = all_logits(self.vocabulary, states)
            return -F.cross_entropy(logits, labels, reduction="none"), (logits.argmax(1) == labels).sum()

        chunks = zip(self.states.split(LOSS_CHUNK_TOKENS), self.labels.split(LOSS_CHUNK_TOKENS), strict=True)
        results = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        values = torch.cat([of_labels for of_labels, _ in results])
        self._measured(-values.detach().sum(), torch.stack([right for _, right in results]).sum())
        return values

    def sequence_log_probabilities(self) -> Tensor:
        """Return the sum of `label_log_probabilities` for each sequence, each label by its weight: [sequences]."""
        values = self.label_log_probabilities()
        weights = self.label_weights
        if weights is not None:
            values = values * weights
        sequences = len(self.examples)
        owners = to_device(np.repeat(np.arange(sequences), self.examples.target.lengths), values.device)
        return values.new_zeros(sequences).index_add(0, owners, values)

    def array(self, name: str) -> Tensor:
        """Return one of the examples' further arrays on the device, with all their values end to end."""
        if name not in self.examples.further:
            raise UserError(f"the loss needs each example's {name}, and this task's examples have none")
        return to_device(self.examples.further[name].tokens, self.labels.device)

    @property
    def label_weights(self) -> Tensor | None:
        """How much each label counts, [labels], unless they all count once."""
        return self.array(LABEL_WEIGHTS) if LABEL_WEIGHTS in self.examples.further else None

    def _measured(self, negative_log_likelihood: Tensor, right: Tensor) -> None:
        if self.aux_losses is not None and not any(term.name == "log_perplexity" for term in self.aux_losses):
            self.aux_losses.extend(
                [AuxLoss("log_perplexity", negative_log_likelihood, 0), AuxLoss("accuracy", right, 0)]
            )


def all_logits(vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    logits = vocabulary.gather(vocabulary.logits(copy_to_group(x, vocabulary.group)))
    return logits[:, : vocabulary.size].to(torch.promote_types(logits.dtype, torch.float32))


class Loss(Configurable):
    """What training minimises. It is given the model's output for one micro-batch at a time."""

    mean_over: ClassVar[Literal["labels", "examples"]] = "labels"  # what the step's sum is divided by the count of
    copies: ClassVar[int] = 1  # of each example, one after another, each with its own dropout
    # A class declared with `captures=True` promises that it can be replayed from a CUDA graph: it reads nothing on
    # the host that changes between batches, and counts only the labels that `output.is_real` marks.
    captures = False

    def __init_subclass__(cls, captures: bool = False) -> None:
        cls.captures = captures

    def __init__(self, config: TrainConfig, settings: Any = None) -> None:
        self.config, self.settings = config, settings

    @property
    def fingerprint(self) -> str:
        """Of its teacher's weights. Checkpoints record it, so that the teacher may move but not change."""
        return ""

    def teacher(self) -> "Description | None":
        """Return any second model that the last stage runs without gradients, for the planner."""

    def start(self, grid: Grid, precision: Precision) -> None:
        """Called once, on the ranks that will compute the loss."""

    def __call__(self, output: Output) -> Tensor:
        """Return the loss summed over the micro-batch. The trainer divides it by the step's count of `mean_over`."""
        raise NotImplementedError


class CrossEntropy(Loss, captures=True):
    def __call__(self, output: Output) -> Tensor:
        return output.cross_entropy(self.config.label_smoothing, self.config.z_loss)
