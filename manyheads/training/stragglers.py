"""Finding a rank that is slower than its peers, and so holds up every step."""

import logging
import socket

import torch
from torch import Tensor

from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)

_SLOW, _LOGS_IN_A_ROW = 1.5, 3
_LEAST_SECONDS = 0.02  # a forward pass that is later by less is within the noise of a busy host


class Stragglers:
    """Ranks that exchange during a pass wait for one another, so their passes take equally long. A product that each
    times alone tells them apart."""

    def __init__(self, grid: Grid, dtype: torch.dtype) -> None:
        self._grid, self._dtype = grid, dtype
        self._suspect, self._logs = -1, 0

    def measure(self, forward_seconds: float) -> tuple[int, float]:
        """The slowest rank, and its time over that of its stage's median rank. One that stays so is warned of."""
        grid = self._grid
        if grid.world.size == grid.pipeline.size:  # stages differ by design, and no rank has a peer
            return 0, 1.0
        times = grid.world.table([forward_seconds, 1 / grid.backend.product_flops(self._dtype)], grid.device)
        (passes, delays), (products, _) = (self._against_peers(column) for column in times.T)
        is_device_slow = products.max() > passes.max().clamp(min=_SLOW)
        lags = products if is_device_slow else passes
        rank, lag = int(lags.argmax()), float(lags.max())
        is_slow = is_device_slow or (lag > _SLOW and delays[rank] > _LEAST_SECONDS)
        self._suspect, self._logs = (rank, self._logs + 1 if rank == self._suspect else 1) if is_slow else (-1, 0)
        if self._logs == _LOGS_IN_A_ROW:
            log.warning(
                "Rank %d on %s is slow: its %s take %.1f times as long as its peers', and have been late for %d logs",
                *(rank, grid.world.gather(socket.gethostname())[rank]),
                *("matrix products" if is_device_slow else "forward passes", lag, self._logs),
            )
        return rank, lag

    def _against_peers(self, seconds: Tensor) -> tuple[Tensor, Tensor]:
        by_stage = seconds.view(self._grid.pipeline.size, -1)
        usual = by_stage.median(dim=1, keepdim=True).values
        return (by_stage / usual).flatten(), (by_stage - usual).flatten()
