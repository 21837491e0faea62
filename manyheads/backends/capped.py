"""Attention whose scores are squashed below a cap, as in Gemma 2. It is plain torch, with no fused kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.generic import Backend


def capped(x: Tensor, cap: float | None) -> Tensor:
    """Return `cap * tanh(x / cap)`, which stays between -cap and cap, or x itself if there is no cap."""
    return cap * torch.tanh(x / cap) if cap else x


class CappedAttention:
    """A backend as it is, but for its attention over rows, which caps the scores."""

    def __init__(self, backend: Backend, cap: float) -> None:
        self._backend = backend
        self._cap = cap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def attend_padded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        dropout: float = 0,
        causal: bool = False,
    ) -> Tensor:
        """Return attention over padded rows, [rows, heads, width, size], with a mask to add to the capped scores."""
        exact = torch.promote_types(queries.dtype, torch.float32)
        scores = capped((queries @ keys.mT).to(exact) * queries.shape[-1] ** -0.5, self._cap)
        if mask is not None:
            scores = scores + mask
        if causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        return F.dropout(scores.softmax(-1), dropout).to(values.dtype) @ values

    attend_in_rows = attend_padded
