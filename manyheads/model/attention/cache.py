"""Attention's keys and values in decoding: those of the source, and those of the tokens so far.

A sentence's hypotheses share one row of entries, and each sees those of its own ancestors. So a step of beam search
reorders a small mask, and not every layer's tensors.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from manyheads.backends.arrays import additive_mask
from manyheads.backends.generic import Backend
from manyheads.model.attention.padding import Rows
from manyheads.model.attention.sdpa import AttentionBackend
from manyheads.model.attention.sparse import Pattern

_STEPS_OF_ROOM = 8  # between two copies, unless sentences leave


def attend_by_sentence(backend: Backend, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[hypotheses, heads, size] over [sentences, heads, entries, size]. Queries that share a key ask as one head."""
    asking = queries.unflatten(0, (len(keys), -1)).transpose(1, 2)
    rows = asking.shape[:3]
    if keys.shape[1] < rows[1]:
        asking, mask = (x.expand(*rows, -1).reshape(*keys.shape[:2], -1, x.shape[3]) for x in (asking, mask))
    return backend.attend_in_rows(asking, keys, values, mask).reshape(*rows, -1).transpose(1, 2).flatten(0, 1)


class SourceCache:
    """One layer's, as its attention backend. A sentence's hypotheses are neighbours, and share them."""

    def __init__(self, rows: Rows, backend: Backend) -> None:
        self._rows, self._backend = rows, backend
        self._stored: list[Tensor] = []  # keys and values [sentences, heads, width, size], and their mask

    def keep(self, sentences: Tensor) -> None:
        self._stored = [tensor.index_select(0, sentences) for tensor in self._stored]

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, dropout: float) -> Tensor:
        if keys is not None and values is not None:
            mask = additive_mask(self._rows.sentence_at[:, None, None] >= 0, keys.dtype)
            self._stored = [self._rows.spread(keys).contiguous(), self._rows.spread(values).contiguous(), mask]
        return attend_by_sentence(self._backend, queries, *self._stored)


class Entries(NamedTuple):
    """What a `Cache` holds, as it hands it to a `StaticCache` and takes it back."""

    seen: Tensor
    places: Tensor
    newest: Tensor
    stored: dict[int, list[Tensor]]
    capacity: int


class _View(NamedTuple):
    """What the layers with one pattern see in a step."""

    visible: slice | Tensor  # the entries that any hypothesis sees
    mask: Tensor  # [sentences, 1, hypotheses, those entries]


class Cache:
    """Self-attention's keys and values for the tokens so far. `patterns` has each decoder layer's, if it is sparse."""

    def __init__(self, sentences: int, patterns: list[Pattern | None], backend: Backend, dtype: torch.dtype) -> None:
        self._patterns = patterns
        self._backend = backend
        self._dtype = dtype
        self._views: dict[Pattern | None, _View] = {}  # of the current step
        device = backend.device
        self._seen = torch.zeros(sentences, 1, 0, dtype=torch.bool, device=device)  # [sentences, hypotheses, entries]
        self._places = torch.zeros(sentences, 0, dtype=torch.long, device=device)  # of each entry in its sentence
        self._newest = torch.full((sentences, 1), -1, device=device)  # the place of each sentence's last token
        self._capacity = 0
        self._stored: dict[int, list[Tensor]] = {}  # by layer: keys and values [sentences, capacity, heads, size]
        self._states: dict[int, list[Tensor]] = {}  # by layer: see `state_of`

    def fill(self, rows: Rows) -> None:
        """Begin with a prompt in each row. Each layer then runs on them with `filling` as its backend."""
        self._seen = rows.sentence_at[:, None] >= 0
        self._capacity = self._seen.shape[2]
        self._places = torch.arange(self._capacity, device=self._seen.device).expand(len(self._seen), -1)
        self._newest = self._seen.sum(2) - 1

    def filling(self, layer: int, rows: Rows, sdpa: AttentionBackend) -> AttentionBackend:
        return _Filling(self._stored.setdefault(layer, []), rows, sdpa, self._states.setdefault(layer, []))

    def advance(self, parents: Tensor, sentences: int) -> Tensor:
        """Begin a step, in which hypothesis i extends `parents[i]`. Returns the places of their new tokens."""
        width = len(parents) // sentences
        for state in self._states.values():
            state[:] = [x[parents] for x in state]
        rows = parents[::width] // self._seen.shape[1]
        self._seen = self._seen.flatten(0, 1)[parents].unflatten(0, (sentences, width))
        has_all, self._places, self._newest = sentences == len(self._places), self._places[rows], self._newest[rows] + 1
        if not has_all or self._seen.shape[2] + width > self._capacity:
            self._compact(rows, _STEPS_OF_ROOM)
        themselves = torch.eye(width, dtype=torch.bool, device=parents.device).expand(sentences, -1, -1)
        self._seen = torch.cat([self._seen, themselves], 2)
        self._places = torch.cat([self._places, self._newest.expand(-1, width)], 1)
        self._views = {pattern: self._view(pattern) for pattern in set(self._patterns)}
        return self._newest.expand(-1, width).flatten()

    def _view(self, pattern: Pattern | None) -> _View:
        if not pattern:
            return _View(slice(self._seen.shape[2]), additive_mask(self._seen[:, None], self._dtype))
        near = pattern.allows(self._newest.cpu().numpy(), self._places.cpu().numpy(), None)
        allowed = self._seen & torch.from_numpy(near).to(self._seen.device)[:, None]
        visible = allowed.flatten(0, 1).any(0).nonzero()[:, 0]
        return _View(visible, additive_mask(allowed[:, None, :, visible], self._dtype))

    def entries(self, steps: int) -> Entries:
        """Return what this holds after a step, with room for some more steps."""
        self._compact(torch.arange(len(self._seen), device=self._seen.device), steps)
        return Entries(self._seen, self._places, self._newest, self._stored, self._capacity)

    def go_on_from(self, entries: Entries) -> None:
        self._seen, self._places, self._newest, self._stored, self._capacity = entries

    def _compact(self, rows: Tensor, steps: int) -> None:
        """Keep these rows, with only the entries that some hypothesis descends from, and make room for some steps."""
        is_live, width = self._seen.any(1), self._seen.shape[1]
        count = int(is_live.sum(1).max())
        order = (~is_live).byte().argsort(dim=1, stable=True)[:, :count]
        self._seen, self._places = (
            self._seen.gather(2, order[:, None].expand(-1, width, -1)),
            self._places.gather(1, order),
        )
        sources = rows[:, None] * self._capacity + F.pad(order, (0, max(steps * width, count // 8)))
        for tensors in self._stored.values():
            tensors[:] = [
                x.flatten(0, 1).index_select(0, sources.flatten()).unflatten(0, sources.shape) for x in tensors
            ]
        self._capacity = sources.shape[1]

    def distances(self, layer: int) -> Tensor:
        visible, _ = self._views[self._patterns[layer]]
        return (self._places[:, visible] - self._newest)[:, None]

    def of_layer(self, layer: int) -> AttentionBackend:
        return Stepping(self, layer, self._states.setdefault(layer, []))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        sentences, width, used = self._seen.shape
        if layer not in self._stored:
            self._stored[layer] = [x.new_empty(sentences, self._capacity, *x.shape[1:]) for x in (keys, values)]
        for stored, newest in zip(self._stored[layer], (keys, values), strict=True):
            stored[:, used - width : used] = newest.unflatten(0, (sentences, width))
        visible, mask = self._views[self._patterns[layer]]
        keys, values = (stored[:, visible].transpose(1, 2) for stored in self._stored[layer])
        if bias is not None:
            mask = mask + bias.transpose(0, 1)
        return attend_by_sentence(self._backend, queries, keys, values, mask)


class StepCache(Protocol):
    """What a step needs of a `Cache` or a `StaticCache`."""

    def distances(self, layer: int) -> Tensor: ...

    def of_layer(self, layer: int) -> AttentionBackend: ...

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor: ...


@dataclass(frozen=True)
class Stepping:
    """One layer's attention backend in a step."""

    cache: StepCache
    layer: int
    state: list[Tensor]

    def distances(self) -> Tensor:
        return self.cache.distances(self.layer)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        return self.cache.attend(self.layer, queries, keys, values, bias)


@dataclass(frozen=True)
class _Filling:
    stored: list[Tensor]
    rows: Rows
    sdpa: AttentionBackend
    state: list[Tensor]

    def distances(self) -> Tensor:
        return self.sdpa.distances()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float = 0.0, bias: Tensor | None = None
    ) -> Tensor:
        self.stored.extend(self.rows.spread(x).transpose(1, 2) for x in (keys, values))
        return self.sdpa(queries, keys, values, dropout, bias)
