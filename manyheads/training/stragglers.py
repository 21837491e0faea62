"""Finding a rank that is slower than its peers, and so holds up every step."""

import logging
import time

import torch
from torch import Tensor

from manyheads.errors import NodeFault
from manyheads.parallel.grid import Grid
from manyheads.training.supervision import node_name

log = logging.getLogger(__name__)

_SLOW = 1.5
_LOGS_IN_A_ROW = 3
LASTING_SECONDS = 300.0  # after which a rank that has been slow throughout is a fault of its node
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
        self._slow_since = 0.0
        self.fault: NodeFault | None = None  # the same on every rank

    def measure(self, forward_seconds: float) -> tuple[int, float]:
        """Return the slowest rank, and its time divided by that of its stage's median rank.

        One that stays slow is warned of. Every rank must call this.
        """
        grid = self._grid
        if grid.world.size == grid.pipeline.size:  # stages differ by design, and no rank has a peer
            return 0, 1.0
        times = grid.world.table(
            [forward_seconds, 1 / grid.backend.product_flops(self._dtype), time.time()], grid.device
        )
        now = float(times[0, 2])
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
            self._slow_since = now
        if self._logs == _LOGS_IN_A_ROW:
            host = grid.world.gather(node_name())[rank]
            log.warning(
                "Rank %d on %s is slow: its %s take %.1f times as long as its peers', and have been late for %d logs",
                rank,
                host,
                "matrix products" if is_device_slow else "forward passes",
                lag,
                self._logs,
            )
        has_lasted = self._logs >= _LOGS_IN_A_ROW and now - self._slow_since >= LASTING_SECONDS
        if has_lasted and product_lags[rank] >= _SLOW and not self.fault:  # slow passes alone may be the model's doing
            host = grid.world.gather(node_name())[rank]
            message = f"rank {rank} on node {host} has been slow for {now - self._slow_since:.0f} s"
            self.fault = NodeFault(message, [rank], is_certain=True)
        return rank, lag

    def _against_peers(self, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """Return each rank's time as a multiple of its stage's median, and as the seconds beyond that."""
        by_stage = seconds.view(self._grid.pipeline.size, -1)
        usual = by_stage.median(dim=1, keepdim=True).values
        return (by_stage / usual).flatten(), (by_stage - usual).flatten()
