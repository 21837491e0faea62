"""The loss's interface, and the paper's label-smoothed cross-entropy (section 5.4)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.config.choice import Configurable, LearnsFrom
from manyheads.config.train import Precision, TrainConfig
from manyheads.data.examples import LABEL_WEIGHTS, Examples
from manyheads.errors import UserError
from manyheads.model.aux_losses import AuxLoss, TakesAuxLosses
from manyheads.model.losses.fused import Mixed, fused_cross_entropy
from manyheads.model.losses.log_probabilities import learning_log_probabilities
from manyheads.parallel.grid import Grid
from manyheads.parallel.tensor import VocabParallelEmbedding, copy_to_group

if TYPE_CHECKING:
    from manyheads.config.schema import Config
    from manyheads.model.description import Description

# The names that the trainer logs itself, under `train/`.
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
    mean_label_weight: float = 1.0  # over the whole step
    labels_an_example: float = 1.0  # likewise
    own_labels: slice | None = None  # of the examples', if a context split leaves this rank only some

    @property
    def count(self) -> int:
        return self.labels.shape[0]

    def add_loss(self, name: str, values: Tensor, weight: float = 1.0) -> None:
        """Add `weight` times the step's mean of `values` [labels] to the loss, and log it as `train/name`."""
        if name in _TAKEN:
            raise UserError(f"the trainer logs train/{name} itself, so give your value another name")
        super().add_loss(name, values, weight)

    def cross_entropy(self, label_smoothing: float = 0.0, z_loss: float = 0.0, mixed: Mixed | None = None) -> Tensor:
        """Return the cross-entropy summed over the labels, each by its weight. It never holds all the logits."""
        weights = self.label_weights
        if mixed and weights is not None:
            raise UserError("this loss does not take examples that have label weights")
        loss, divergence, negative_log_likelihood, right = fused_cross_entropy(
            self.vocabulary, self.states, self.labels, label_smoothing, z_loss, mixed, self.is_real, weights
        )
        self._measured(negative_log_likelihood, right)
        if mixed and self.aux_losses is not None:
            self.aux_losses.append(AuxLoss("divergence", divergence, 0))
        return loss

    def logits(self) -> Tensor:
        """Return the logits [labels, vocabulary], in at least fp32. They take far more memory than `cross_entropy`."""
        logits = all_logits(self.vocabulary, self.states)
        labels = self.labels if self.is_real is None else self.labels.where(self.is_real, -1)
        losses = F.cross_entropy(logits.detach(), labels, ignore_index=-1, reduction="none")
        self._measured(self._weighted(losses).sum(), self._weighted(logits.argmax(1) == labels).sum())
        return logits

    def log_by_example(self, name: str, values: Tensor) -> None:
        """Log the step's mean of `values`, of which each example or group has one, as `train/name`."""
        if self.aux_losses is not None:
            self.aux_losses.append(AuxLoss(name, values.detach().float().sum() * self.labels_an_example, 0))

    def label_log_probabilities(self, temperature: float = 1.0) -> Tensor:
        """Return each label's log-probability [labels], with its gradient. It holds the logits of a chunk at a time."""
        values, is_right = learning_log_probabilities(self.vocabulary, self.states, self.labels, temperature)
        self._measured(-self._weighted(values.detach()).sum(), self._weighted(is_right).sum())
        return values

    def sequence_log_probabilities(self) -> Tensor:
        """Return the sum of `label_log_probabilities` for each sequence, each label by its weight: [sequences]."""
        values = self._weighted(self.label_log_probabilities())
        return values.new_zeros(len(self.examples)).index_add(0, self.owners, values)

    @property
    def owners(self) -> Tensor:
        """The index of each label's sequence: [labels]."""
        return to_device(np.repeat(np.arange(len(self.examples)), self.examples.target.lengths), self.labels.device)

    def array(self, name: str) -> Tensor:
        """Return one of the examples' further arrays on the device, with all their values end to end."""
        if name not in self.examples.further:
            raise UserError(
                f"the loss needs each example's {name}, and these examples have none. The task must add that array "
                "in `for_training`, and to the trial step's examples in `completed`"
            )
        return to_device(self.examples.further[name].tokens, self.labels.device)

    @property
    def label_weights(self) -> Tensor | None:
        """How much each label counts, [labels], unless they all count once."""
        if LABEL_WEIGHTS not in self.examples.further:
            return None
        return self.array(LABEL_WEIGHTS)[self.own_labels or slice(None)]

    def _weighted(self, values: Tensor) -> Tensor:
        """Return a value for each label, times that label's weight."""
        weights = self.label_weights
        return values if weights is None else values * weights

    def _measured(self, negative_log_likelihood: Tensor, right: Tensor) -> None:
        """Log the weighted sums of the negative log-likelihood and of the right guesses, once for a micro-batch."""
        if self.aux_losses is None or any(aux_loss.name == "log_perplexity" for aux_loss in self.aux_losses):
            return
        for name, total in {"log_perplexity": negative_log_likelihood, "accuracy": right}.items():
            if self.mean_label_weight != 1:  # it will be divided by the count of labels, and not by their weights
                total = total / self.mean_label_weight
            self.aux_losses.append(AuxLoss(name, total, 0))


def all_logits(vocabulary: VocabParallelEmbedding, x: Tensor) -> Tensor:
    """Return the logits of every class, on every tensor rank: [tokens, d_model] -> fp32 or better [tokens, classes]."""
    logits = vocabulary.gather(vocabulary.logits(copy_to_group(x, vocabulary.group)))
    return logits[:, : vocabulary.size].to(torch.promote_types(logits.dtype, torch.float32))


class Loss(Configurable):
    """What training minimises. It is given the model's output for one micro-batch at a time."""

    mean_over: ClassVar[Literal["labels", "examples"]] = "labels"  # what the step's sum is divided by the count of
    takes_label_weights: ClassVar[bool] = True
    copies: ClassVar[int] = 1  # of each example, one after another, each with its own dropout
    # What it learns from: targets; a chosen and a rejected text, perhaps with what the starting model made of each; or
    # the model's own samples.
    learns_from: ClassVar[LearnsFrom] = "targets"
    rate_scale: ClassVar[float] = 1.0  # times the rate of fine-tuning's defaults
    # A class declared with `captures=True` promises that it can be replayed from a CUDA graph: it reads nothing on
    # the host that changes between batches, and counts only the labels that `output.is_real` marks.
    captures = False
    # One declared with `tokenwise=True` is a sum over labels that knows nothing of their sequences. So under a context
    # split each rank computes it for its own. Any other is computed whole on each.
    tokenwise = False

    def __init_subclass__(cls, captures: bool = False, tokenwise: bool = False) -> None:
        if cls.mean_over not in ("labels", "examples"):
            raise UserError(f"{cls.__name__}.mean_over must be labels or examples, and not {cls.mean_over!r}")
        cls.captures = captures
        cls.tokenwise = tokenwise

    def __init__(self, config: TrainConfig, settings: Any = None) -> None:
        self.config = config
        self.settings = settings

    @property
    def fingerprint(self) -> str:
        """A fingerprint of its teacher's weights, or an empty string if it has no teacher.

        Checkpoints record it, so that the teacher may move but not change.
        """
        return ""

    @classmethod
    def completed(cls, made_up: Examples) -> Examples:
        """Return made-up examples, as a trial step uses them, with the groups and the arrays that this loss needs."""
        return made_up

    @property
    def samples(self) -> int:
        """How many sequences a step trains on for each stored example."""
        return 1

    def step_source(self, trainer: Any) -> Any:
        """Return a `StepSource` that makes the steps' examples for this loss, or None if the stored ones serve."""

    def fetch(self, config: "Config") -> None:
        """Download what it needs, and raise if that does not work. `submit` calls this, and so does a new run."""

    def teacher(self) -> "Description | None":
        """Return any second model that the last stage runs without gradients, for the planner."""

    def start(self, grid: Grid, precision: Precision) -> None:
        """Set up whatever the loss needs on the device. It is called once, on the ranks that will compute the loss."""

    def __call__(self, output: Output) -> Tensor:
        """Return the loss summed over the micro-batch. The trainer divides it by the step's count of `mean_over`."""
        raise NotImplementedError


class CrossEntropy(Loss, captures=True, tokenwise=True):
    """The paper's loss: cross-entropy with label smoothing, and any z-loss."""

    def __call__(self, output: Output) -> Tensor:
        return output.cross_entropy(self.config.label_smoothing, self.config.z_loss)
