"""T5's relative positions."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.model.batch import Tokens
from manyheads.model.positions.base import Distances, Positions, PositionSite
from manyheads.parallel.parameters import Init, new_parameter

RELATIVE_BUCKETS = 32
RELATIVE_REACH = 128  # beyond this, all distances share a bucket


class RelativeBias(Positions, captures=True):
    """Adds a learned bias to the attention scores, by head and by bucket of distance."""

    acts_on = "scores"
    is_transposed = True  # against other libraries, so that it is split by heads
    buckets: Tensor

    def __init__(self, site: PositionSite, settings: Any = None) -> None:
        super().__init__(site, settings)
        self.register_buffer("buckets", torch.from_numpy(_buckets(site.is_causal)), persistent=False)
        init = Init("normal", (site.config.d_model**-0.5,))
        self.weight = new_parameter((site.config.heads, RELATIVE_BUCKETS), init, site.group)

    def forward(self, tokens: Tokens, distances: Distances) -> Tensor:
        by_distance = F.embedding(self.buckets, self.weight.T)
        rows = distances().clamp(-RELATIVE_REACH, RELATIVE_REACH) + RELATIVE_REACH
        return F.embedding(rows, by_distance).movedim(-1, 0)


def _buckets(causal: bool) -> np.ndarray:
    """Return the bucket of each distance, for keys from the furthest behind to the furthest ahead."""
    ahead = np.arange(-RELATIVE_REACH, RELATIVE_REACH + 1)
    count = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    distance = np.maximum(-ahead, 0) if causal else abs(ahead)
    near = count // 2  # each of these has a bucket; further ones share buckets that widen geometrically
    far = near + np.log(np.maximum(distance, near) / near) / np.log(RELATIVE_REACH / near) * near + 1e-9
    bucket = np.where(distance < near, distance, np.minimum(far.astype(np.int64), count - 1))
    return bucket if causal else np.where(ahead > 0, bucket + count, bucket)
