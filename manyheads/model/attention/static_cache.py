"""Decoding's keys and values with fixed shapes and addresses, for some steps, so that a CUDA graph can hold a step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.arrays import additive_mask
from manyheads.backends.generic import Backend
from manyheads.model.attention.cache import Entries, Stepping, attend_by_sentence
from manyheads.model.attention.sdpa import AttentionBackend


class StaticCache:
    """It goes on from a `Cache` that has room for its steps. No sentence leaves it, and nothing is compacted.

    A query attends over the whole capacity, and a mask hides the entries that are not written yet.
    """

    def __init__(self, entries: Entries, backend: Backend, dtype: torch.dtype) -> None:
        self._backend = backend
        self._dtype = dtype
        self._stored = entries.stored
        _, width, used = entries.seen.shape
        room = entries.capacity - used
        self._seen = F.pad(entries.seen, (0, room))
        self._places = F.pad(entries.places, (0, room))
        self._newest = entries.newest.clone()
        self._written = torch.arange(used - width, used, device=backend.device)  # the entries of the last step
        self._themselves = torch.eye(width, dtype=torch.bool, device=backend.device)

    @property
    def state(self) -> list[Tensor]:
        """The tensors that a step changes, but for the keys and values that it writes."""
        return [self._seen, self._places, self._newest, self._written]

    def advance(self, parents: Tensor) -> Tensor:
        """Begin a step, in which hypothesis i extends `parents[i]`. Returns the places of their new tokens."""
        sentences, width, _ = self._seen.shape
        self._newest.add_(1)
        self._written.add_(width)
        self._seen.copy_(self._seen.flatten(0, 1).index_select(0, parents).view_as(self._seen))
        self._seen.index_copy_(2, self._written, self._themselves.expand(sentences, -1, -1))
        self._places.index_copy_(1, self._written, self._newest.expand(-1, width))
        self._mask = additive_mask(self._seen[:, None], self._dtype)
        return self._newest.expand(-1, width).flatten()

    def distances(self, layer: int) -> Tensor:
        return (self._places - self._newest)[:, None]

    def of_layer(self, layer: int) -> AttentionBackend:
        return Stepping(self, layer, [])

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        for stored, newest in zip(self._stored[layer], (keys, values), strict=True):
            stored.index_copy_(1, self._written, newest.unflatten(0, self._seen.shape[:2]))
        keys, values = (stored.transpose(1, 2) for stored in self._stored[layer])
        mask = self._mask if bias is None else self._mask + bias.transpose(0, 1)
        return attend_by_sentence(self._backend, queries, keys, values, mask)

    def entries(self) -> Entries:
        """Return what a `Cache` needs to go on from here."""
        used = int(self._written[-1]) + 1
        capacity = self._seen.shape[2]
        return Entries(self._seen[:, :, :used], self._places[:, :used], self._newest, self._stored, capacity)
