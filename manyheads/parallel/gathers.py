"""The updated weights on their way to every data rank, while the next forward pass begins."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from manyheads.backends.exchange import Wait
from manyheads.backends.generic import Backend
from manyheads.parallel.group import Group


class FlatWeights(NamedTuple):
    parameters: Sequence[nn.Parameter]
    values: Tensor  # that they are views of
    shards: Group  # the ranks that each update a part of them


class Gathers:
    """Gathers buckets in waves of 1, 2, 4 and so on, in the order that the forward pass needs them.

    So the pass soon has its first weights, and a model of any size takes only a few launches.
    """

    def __init__(self, buckets: Sequence[FlatWeights], backend: Backend) -> None:
        self._backend = backend
        shared = [bucket for bucket in buckets if bucket.shards.size > 1]
        self._waves = [shared[2**wave - 1 : 2 ** (wave + 1) - 1] for wave in range(len(shared).bit_length())]
        self._under_way: dict[int, list[Wait]] = {}  # by wave
        self._asked_for = 0  # the count of waves that the present forward pass has waited for

    def begin(self) -> None:
        for number, wave in enumerate(self._waves):
            by_group: dict[Group, list[Tensor]] = defaultdict(list)
            for bucket in wave:
                by_group[bucket.shards].append(bucket.values)
            self._under_way[number] = [group.all_gather_together_(flats) for group, flats in by_group.items()]

    def finish(self) -> None:
        """Call this before the weights are used in any other way than by the model's forward pass."""
        self._wait_for(len(self._waves))

    def hook(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        """Have each layer, and each other module with parameters of its own, wait for them before it runs."""
        waves_needed = {
            parameter: number + 1
            for number, wave in enumerate(self._waves)
            for bucket in wave
            for parameter in bucket.parameters
        }
        if not waves_needed:
            return
        model.register_forward_pre_hook(self._start_pass)
        in_layers = set(chain.from_iterable(layer.modules() for layer in layers))
        others = [module for module in model.modules() if module not in in_layers]
        for module in (*layers, *others):
            parameters = module.parameters(recurse=module in in_layers)
            if waves := max((waves_needed.get(parameter, 0) for parameter in parameters), default=0):
                module.register_forward_pre_hook(partial(self._before_use, waves))

    def _start_pass(self, *_: Any) -> None:
        self._asked_for = 0

    def _before_use(self, waves: int, *_: Any) -> None:
        """A pass asks for each wave once, since a CUDA graph must be cut where it does."""
        if waves > self._asked_for:
            self._asked_for = waves
            self._backend.outside_graph(partial(self._wait_for, waves))

    def _wait_for(self, waves: int) -> None:
        for number in range(waves):
            for wait in self._under_way.pop(number, []):
                wait()
