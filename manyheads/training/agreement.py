"""The one exchange after each step, which settles all that differs between ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.backends.arrays import to_device
from manyheads.parallel.grid import Grid
from manyheads.training.policy import Requests


class Agreed(NamedTuple):
    """What every rank knows after a step."""

    loss: float
    requests: Requests  # each holds if any rank has made it
    signal: int  # that asked for the stop, or 0
    has_bad_memory: bool


def agree(grid: Grid, loss: Tensor, requests: Requests, signal: int, memory_votes: Tensor) -> Agreed:
    """Sum the ranks' losses and their votes. Every rank must call this."""
    votes = to_device(np.array([signal > 0, signal, *requests], np.float32), grid.device)
    totals = grid.world.sum_(torch.cat([loss[None], votes, memory_votes]))
    total_loss, signalled_ranks, sum_of_signals, *counts = totals.tolist()
    return Agreed(
        loss=total_loss,
        requests=Requests(*(count > 0 for count in counts[: len(requests)])),
        signal=round(sum_of_signals / max(signalled_ranks, 1)),
        has_bad_memory=any(counts[len(requests) :]),
    )
