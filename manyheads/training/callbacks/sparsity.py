"""Gradual magnitude pruning (Zhu and Gupta, 2017), of each matrix of the layers by itself.

A pruned weight is one that is zero, so there is no mask to save, and a run resumes on any layout.
"""

import logging
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.optim.update_rule import AVERAGE, is_frozen
from manyheads.training.callbacks.base import Callback

if TYPE_CHECKING:  # checking a config imports its callbacks, and should not bring in DeepSpeed
    from manyheads.parallel.engine import Fragment

log = logging.getLogger(__name__)


class Sparsity(Callback):
    """The callback that prunes as `train.sparsity` says, and does nothing without that."""

    @classmethod
    def check(cls, config: Config) -> None:
        train = config.train
        if not train.sparsity:
            return
        if train.lora or config.optimizer.ema_decay or AVERAGE in config.optimizer.cls.state:
            raise UserError(
                "train.sparsity prunes the weights that learn, so it cannot go with LoRA or an average of them"
            )
        if train.sparsity.end > train.steps:
            log.warning(
                "train.sparsity.end=%d is after train.steps=%d, so the model will have fewer zeros. "
                "Unless the run is to be continued, end sooner",
                train.sparsity.end,
                train.steps,
            )

    def on_start(self, step: int) -> None:
        train = self.trainer.config.train
        self._plan = train.sparsity
        self._masks: list[Tensor] = []
        self._sizes: dict[str, int] = {}  # of the matrices to prune
        for name, placement in self.trainer.description.placements.items():
            is_in_layer = name.startswith(("encoder.", "decoder.")) and ".router." not in name
            is_weight_matrix = placement.is_matrix and name.endswith(".weight")
            if is_in_layer and is_weight_matrix and not is_frozen(train, name, placement):
                self._sizes[name] = math.prod(placement.shape)

    def _fragments(self) -> list["Fragment"]:
        """Return this rank's fragments of the matrices to prune."""
        return [fragment for fragment in self.trainer.engine.fragments() if fragment.name in self._sizes]

    def before_step(self, step: int) -> None:
        if self._plan and step > self._plan.start:
            self._masks = [fragment.weights == 0 for fragment in self._fragments()]

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        plan = self._plan
        if not plan or step <= plan.start:
            return
        fragments = self._fragments()
        for fragment, mask in zip(fragments, self._masks, strict=True):
            fragment.weights.masked_fill_(mask, 0)
        if step == plan.end or (step < plan.end and (step - plan.start) % plan.every == 0):
            self._prune(plan.share_at(step))
        self.trainer.engine.state.update_working_copies()

    @torch.no_grad()
    def after_rollback(self, step: int) -> None:
        """Make up for the pruning that has been undone, since the schedule does not go back."""
        plan = self._plan
        if not plan or step <= plan.start:
            return
        last_pruned = plan.end if step >= plan.end else step - (step - plan.start) % plan.every
        if last_pruned > plan.start:
            self._prune(plan.share_at(last_pruned))
            self.trainer.engine.state.update_working_copies()

    def _prune(self, share: float) -> None:
        """Set this share of each matrix to zero: the weights of least magnitude. Every rank must call this."""
        fragments = self._fragments()
        largest = self._largest_pruned(fragments, share)
        for fragment in fragments:
            fragment.weights.masked_fill_(_magnitudes(fragment) <= largest[fragment.name], 0)

    def _largest_pruned(self, fragments: list["Fragment"], share: float) -> dict[str, int]:
        """Return the largest magnitude to prune in each matrix, as the bits of its float.

        A matrix lies on many ranks, so they count their way to its quantile a byte at a time.
        """
        grid = self.trainer.grid
        rows = {name: row for row, name in enumerate(self._sizes)}
        still_to_prune = torch.tensor([[round(share * size)] for size in self._sizes.values()])
        bits = torch.zeros_like(still_to_prune)
        for shift in (24, 16, 8, 0):
            counts = torch.zeros(len(rows), 256, dtype=torch.long, device=grid.device)
            for fragment in fragments:
                if fragment.is_copy:
                    continue
                row = rows[fragment.name]
                leading = _magnitudes(fragment) >> shift
                is_left = leading >> 8 == int(bits[row])
                counts[row] += leading.new_zeros(256).index_add_(0, leading & 255, is_left.int()).to(grid.device)
            counts = grid.world.sum_(counts).cpu()
            byte = (counts.cumsum(1) < still_to_prune).sum(1, keepdim=True)
            still_to_prune = still_to_prune - (counts.cumsum(1) - counts).gather(1, byte)
            bits = bits * 256 + byte
        return dict(zip(rows, bits.flatten().tolist(), strict=True))


def _magnitudes(fragment: "Fragment") -> Tensor:
    """Return the bits of the weights' absolute values as integers, which have the same order."""
    return fragment.weights.abs().view(torch.int32)
