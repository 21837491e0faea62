"""Finding a rank that is slower than its peers, and so holds up every step."""

import logging
import socket

import torch
from torch import Tensor

from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)

_SLOW = 1.5
_LOGS_IN_A_ROW = 3
_LEAST_SECONDS = 0.02  # a forward pass that is later by less is within the noise of a busy host


class Stragglers:
    """The watch for a rank that is slower than the others of its stage.

    Ranks that exchange during a pass wait for one another, so their passes take equally long. A product that each times
    alone tells them apart.
    """

    def __init__(self, grid: Grid, dtype: torch.dtype) -> None:
        self._grid = grid
        self._dtype = dtype
        self._suspect = -1
        self._logs = 0

    def measure(self, forward_seconds: float) -> tuple[int, float]:
        """Return the slowest rank, and its time divided by that of its stage's median rank.

        One that stays slow is warned of. Every rank must call this.
        """
        grid = self._grid
        if grid.world.size == grid.pipeline.size:  # stages differ by design, and no rank has a peer
            return 0, 1.0
        times = grid.world.table([forward_seconds, 1 / grid.backend.product_flops(self._dtype)], grid.device)
        pass_lags, delays = self._against_peers(times[:, 0])
        product_lags, _ = self._against_peers(times[:, 1])
        is_device_slow = product_lags.max() > pass_lags.max().clamp(min=_SLOW)
        lags = product_lags if is_device_slow else pass_lags
        rank = int(lags.argmax())
        lag = float(lags.max())
        is_slow = is_device_slow or (lag > _SLOW and delays[rank] > _LEAST_SECONDS)
        if not is_slow:
            self._suspect = -1
            self._logs = 0
        elif rank == self._suspect:
            self._logs += 1
        else:
            self._suspect = rank
            self._logs = 1
        if self._logs == _LOGS_IN_A_ROW:
            host = grid.world.gather(socket.gethostname())[rank]
            log.warning(
                "Rank %d on %s is slow: its %s take %.1f times as long as its peers', and have been late for %d logs",
                rank,
                host,
                "matrix products" if is_device_slow else "forward passes",
                lag,
                self._logs,
            )
        return rank, lag

    def _against_peers(self, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """Return each rank's time as a multiple of its stage's median, and as the seconds beyond that."""
        by_stage = seconds.view(self._grid.pipeline.size, -1)
        usual = by_stage.median(dim=1, keepdim=True).values
        return (by_stage / usual).flatten(), (by_stage - usual).flatten()
