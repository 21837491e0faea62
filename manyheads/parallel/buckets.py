"""Gradients on their way from the backward pass to the data rank that updates them, a bucket at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from manyheads.backends.exchange import Wait
from manyheads.parallel.grid import Group


class Bucket:
    """Parameters that lie in one flat tensor, of which each data rank owns an equal shard.

    As ZeRO 1 has it: their gradients add up in fp32 over a step's passes, and are reduced once.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], weights: Tensor, data: Group, uses: int = 1) -> None:
        """`uses` counts this rank's stages that have these parameters, each with a backward pass of its own."""
        self.parameters, self._weights, self._data, self._uses = parameters, weights, data, uses
        self._gradients: Tensor | None = None
        self._written: set[nn.Parameter] = set()
        self._has_padding = sum(parameter.numel() for parameter in parameters) < len(weights)
        self._missing = 0
        self._wait: Wait | None = None

    def start_step(self, passes: int) -> None:
        self._missing = passes * self._uses * len(self.parameters)
        self._written.clear()

    def add(self, parameter: nn.Parameter) -> None:
        """Take the gradient that a backward pass has just given it."""
        total, gradient = self._total_of(parameter), parameter.grad
        assert gradient is not None
        total.add_(gradient) if parameter in self._written else total.copy_(gradient)
        parameter.grad = None
        self._written.add(parameter)
        self._missing -= 1

    @property
    def is_full(self) -> bool:
        return self._missing == 0

    def reduce(self) -> None:
        """Begin to. The backward pass goes on meanwhile."""
        for parameter in set(self.parameters) - self._written:
            self._total_of(parameter).zero_()
        self._wait = self._data.reduce_scatter_(self._flat())

    def make_room(self) -> None:
        """The next bucket is on its way, or the pass is over."""

    def reduced(self) -> Tensor:
        """This rank's shard of the sum over the data ranks. The memory goes with it, until the next gradient."""
        assert self._wait is not None
        self._wait()
        shard, self._wait, self._gradients = self._data.shard(self._flat()), None, None
        return shard

    def _flat(self) -> Tensor:
        if self._gradients is None:
            new = torch.zeros_like if self._has_padding else torch.empty_like
            self._gradients = new(self._weights, dtype=torch.float32)
        return self._gradients

    def _total_of(self, parameter: nn.Parameter) -> Tensor:
        return self._flat().as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())


class ShardedBucket(Bucket):
    """As ZeRO 2 has it: each pass's gradients are reduced, and only this rank's shard adds up, in `total`."""

    def __init__(self, parameters: Sequence[nn.Parameter], weights: Tensor, data: Group, total: Tensor) -> None:
        super().__init__(parameters, weights, data)
        self._total, self._is_first_pass = total, True

    def start_step(self, passes: int) -> None:
        super().start_step(1)
        self._is_first_pass = True

    def make_room(self) -> None:
        if self._wait is None:
            return
        shard = super().reduced()
        if not self._is_first_pass:  # an offloaded total comes here to be added, so that the host need not wait
            shard += self._total.to(shard.device, non_blocking=True)
        self._total.copy_(shard, non_blocking=True)
        self._is_first_pass = False
        super().start_step(1)

    def reduced(self) -> Tensor:
        self.make_room()
        return self._total


class Reducer:
    """Reduces each bucket as soon as it is full and those before it have gone, so every rank keeps one order."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.buckets, self._sent = buckets, 0
        self._bucket_of = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
        for parameter in self._bucket_of:
            parameter.register_post_accumulate_grad_hook(self._add)

    def start_step(self, passes: int) -> None:
        self._sent = 0
        for bucket in self.buckets:
            bucket.start_step(passes)

    def flush(self) -> None:
        """After a backward pass that ends in a reduction. A bucket is left only if one of its parameters was unused."""
        while self._sent < len(self.buckets):
            self._send_next()
        self.buckets[-1].make_room()
        self._sent = 0

    def _add(self, parameter: nn.Parameter) -> None:
        self._bucket_of[parameter].add(parameter)
        while self._sent < len(self.buckets) and self.buckets[self._sent].is_full:
            self._send_next()

    def _send_next(self) -> None:
        self.buckets[self._sent].reduce()
        if self._sent:
            self.buckets[self._sent - 1].make_room()
        self._sent += 1
