"""The one exchange after each step, which settles all that differs between ranks."""

import time
from typing import NamedTuple

import numpy as np
import torch

from manyheads.backends.arrays import to_device
from manyheads.parallel.engine import StepResult
from manyheads.training.checkpoints import Checkpoints
from manyheads.training.policy import Requests
from manyheads.training.stopping import most_unsaved_seconds, stop_file_exists, stop_signal
from manyheads.training.trainer import Trainer


class Agreed(NamedTuple):
    """What every rank knows after a step."""

    loss: float
    requests: Requests
    save_failed: bool  # on some rank, in the background
    signal: int  # that asked for the stop, or 0


def agree(
    trainer: Trainer, result: StepResult, scheduled_at: float, checkpoints: Checkpoints, data_failed: bool
) -> Agreed:
    """Sum the ranks' losses and their votes. Only the main rank's clock counts. Every rank must call this."""
    grid = trainer.grid
    minutes = trainer.config.train.checkpoint_minutes
    now = time.monotonic()
    signal = stop_signal()
    own_requests = Requests(
        save_by_clock=grid.is_main and minutes is not None and now - scheduled_at >= 60 * minutes,
        save_to_resume=grid.is_main and now - checkpoints.saved_at >= most_unsaved_seconds(),
        data_failed=data_failed,
        stop=signal > 0 or (grid.is_main and stop_file_exists()),
    )
    votes = np.array([checkpoints.has_failed, signal > 0, signal, *own_requests], np.float32)
    totals = grid.world.sum_(torch.cat([result.loss[None], to_device(votes, grid.device)]))
    loss, failed_saves, signalled_ranks, sum_of_signals, *requests = totals.tolist()
    return Agreed(
        loss=loss,
        requests=Requests(*(count > 0 for count in requests)),
        save_failed=failed_saves > 0,
        signal=round(sum_of_signals / max(signalled_ranks, 1)),
    )
