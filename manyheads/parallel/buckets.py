"""Gradients on their way from the backward pass to the data rank that updates them, a bucket at a time."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from manyheads.backends.exchange import Wait, done
from manyheads.backends.generic import Backend
from manyheads.backends.gradients import Total, Write, offer_total
from manyheads.parallel.group import Group

Deferred = deque[Callable[[], None]]  # what is left to do of a backward pass, in its order


class Bucket:
    """Parameters that lie in one flat tensor, of which each data rank owns an equal shard.

    As ZeRO 1 has it: their gradients add up in fp32 over a step's passes, and are reduced once.
    """

    virtual_stages: Collection[int] = (0,)  # those of this rank's that use its parameters

    def __init__(self, parameters: Sequence[nn.Parameter], weights: Tensor, data: Group, uses: int = 1) -> None:
        """Make the bucket of `parameters`, which are views of the flat `weights` that the group `data` divides.

        `uses` counts this rank's stages that have these parameters, each with a backward pass of its own.
        """
        self.parameters = parameters
        self._weights = weights
        self.data = data
        self._uses = uses
        self.is_static = False  # the gradients keep their memory, and are zeroed before each step, as a graph needs
        self.own_squares: list[Tensor] | None = None  # if set, it gets the squared norm of what is to be reduced
        self._gradients: Tensor | None = None
        self._written: set[nn.Parameter] = set()
        self._has_padding = sum(parameter.numel() for parameter in parameters) < len(weights)
        self._missing = 0
        self._wait: Wait | None = None

    def start_step(self, passes: int) -> None:
        """Prepare for the gradients of a step with this many backward passes."""
        self._missing = passes * self._uses * len(self.parameters)
        self._written = set(self.parameters) if self.is_static else set()

    def claim(self, parameter: nn.Parameter) -> Total:
        """Return the sum of the parameter's gradients so far, which the caller must write or add to."""
        is_new = parameter not in self._written
        self._written.add(parameter)
        return Total(self._total_of(parameter), is_new)

    def add(self, parameter: nn.Parameter) -> None:
        """Move the gradient that a backward pass has just given the parameter into the bucket's sum.

        There is none if the pass has added it to the sum itself.
        """
        if parameter.grad is None:
            return
        total = self.claim(parameter)
        if total.is_new:
            total.values.copy_(parameter.grad)
        else:
            total.values.add_(parameter.grad)
        parameter.grad = None

    def count(self, gradients: int) -> None:
        """Note that this many more of the step's gradients have been added."""
        self._missing -= gradients

    @property
    def is_full(self) -> bool:
        """Whether every gradient that is due before the next reduction has been added."""
        return self._missing == 0

    def reduce(self) -> None:
        """Begin to sum each shard of the gradients on the data rank that owns it.

        The backward pass goes on meanwhile. A parameter that got no gradient counts as zeros.
        """
        for parameter in set(self.parameters) - self._written:
            self._total_of(parameter).zero_()
        if self.own_squares is not None:
            self.own_squares.append(self.gradients().dot(self.gradients()))
        self._wait = self.data.reduce_scatter_(self.gradients())

    def make_room(self) -> None:
        """Free the memory of a reduction that has begun, if this kind of bucket can. This one cannot.

        It is called when the next bucket is on its way, or the pass is over.
        """

    def finish_reducing(self) -> None:
        """Wait for the reduction, if one has begun."""
        if self._wait is not None:
            self._wait()
            self._wait = done

    def reduced(self) -> Tensor:
        """Wait for the reduction, and return this rank's shard of the sum over the data ranks.

        The bucket's memory goes with it, until the next gradient.
        """
        assert self._wait is not None
        self._wait()
        self._wait = None
        shard = self.data.shard(self.gradients())
        if not self.is_static:
            self._gradients = None
        return shard

    def gradients(self) -> Tensor:
        """Return the flat fp32 tensor in which the gradients add up, and allocate it if there is none."""
        if self._gradients is None:
            new = torch.zeros_like if self._has_padding else torch.empty_like
            self._gradients = new(self._weights, dtype=torch.float32)
        return self._gradients

    def _total_of(self, parameter: nn.Parameter) -> Tensor:
        """Return the view of `gradients()` that belongs to this parameter."""
        return self.gradients().as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())


class ShardedBucket(Bucket):
    """A bucket as ZeRO 2 has it: each pass's gradients are reduced, and only this rank's shard adds up, in `total`."""

    def __init__(self, parameters: Sequence[nn.Parameter], weights: Tensor, data: Group, total: Tensor) -> None:
        super().__init__(parameters, weights, data)
        self._total = total
        self._is_first_pass = True

    def start_step(self, passes: int) -> None:
        super().start_step(1)
        self._is_first_pass = True

    def make_room(self) -> None:
        """Finish a reduction that has begun, add this rank's shard to the total, and let the rest go."""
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
    """The receiver of the backward pass's gradients, which puts them in their buckets and reduces those.

    It reduces each bucket as soon as it is full and those before it have gone, so every rank keeps one order.
    """

    def __init__(self, buckets: Sequence[Bucket], backend: Backend) -> None:
        self.buckets = buckets
        self._backend = backend
        self._due = buckets  # those that are reduced next, in their order
        self._sent = 0
        self._has_open_pass = False
        self._deferred: Deferred | None = None
        self._is_in_step = False
        self._uncounted: Counter[Bucket] | None = None  # during a capture, the gradients since the graph began
        self._captured: Counter[Bucket] = Counter()  # and those since the backward pass did
        self._bucket_of = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
        for parameter in self._bucket_of:
            parameter.register_post_accumulate_grad_hook(self._add)
            offer_total(parameter, partial(self._claim, parameter), partial(self._defer, parameter))

    def set_static(self, is_static: bool) -> None:
        """Keep the gradients at one address from step to step, or stop doing so."""
        for bucket in self.buckets:
            bucket.is_static = is_static

    def start_step(self, passes: int) -> None:
        """Prepare every bucket for a step with this many backward passes, and zero the static ones."""
        self._sent = 0
        self._is_in_step = True
        for bucket in self.buckets:
            bucket.start_step(passes)
        if static := [bucket.gradients() for bucket in self.buckets if bucket.is_static]:
            torch._foreach_zero_(static)

    def begin_pass(self, virtual_stage: int | None) -> None:
        """In a pipeline under ZeRO 2, finish the last backward pass's reductions, and expect this stage's next.

        With None, the pass that follows defers all its reductions.
        """
        if self._has_open_pass:
            self.flush()
        self._due = [bucket for bucket in self.buckets if virtual_stage in bucket.virtual_stages]
        self._has_open_pass = bool(self._due)

    @contextmanager
    def deferring(self) -> Iterator[Deferred]:
        """Have a backward pass within the block put off what gradients it can, and every reduction. See `catch_up`."""
        self._deferred = deque()
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def catch_up(self, deferred: Deferred) -> None:
        """Do what a backward pass has put off. Each piece's tensors are freed as soon as it is done."""
        while deferred:
            deferred.popleft()()

    def end_passes(self) -> None:
        """Note that the step's passes are over.

        From now until the next step, a backward pass is no part of training, and cannot claim a total.
        """
        self._is_in_step = False

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Keep the reductions out of the CUDA graph of a backward pass that is captured within the block.

        Data ranks replay different graphs, which NCCL does not allow if those hold exchanges. So the graph is cut
        where a bucket may fill, and the host begins the reduction there.
        """
        self._uncounted = Counter()
        self._captured.clear()
        try:
            yield
            self._cut_graph()
        finally:
            self._uncounted = None

    def flush(self) -> None:
        """Reduce the buckets that are left, and wait for all, after a backward pass that ends in a reduction.

        A bucket is left only if one of its parameters was unused.
        """
        while self._sent < len(self._due):
            self._send_next()
        for bucket in self._due:  # here, so that the wait for a slower rank is not logged as the optimizer's time
            bucket.make_room()
            bucket.finish_reducing()
        self._sent = 0
        self._has_open_pass = False

    def _claim(self, parameter: nn.Parameter) -> Total | None:
        """Return the sum of the parameter's gradients for the caller to write, or None outside a step."""
        return self._bucket_of[parameter].claim(parameter) if self._is_in_step else None

    def _defer(self, parameter: nn.Parameter, write: Write) -> bool:
        """Put off the writing of a parameter's gradient, if this backward pass may. Return whether it did."""
        if self._deferred is not None:
            self._deferred.append(lambda: write(self._bucket_of[parameter].claim(parameter)))
        return self._deferred is not None

    def _add(self, parameter: nn.Parameter) -> None:
        """Put a parameter's new gradient in its bucket, and count it: now, or during a capture at the next cut."""
        bucket = self._bucket_of[parameter]
        bucket.add(parameter)
        if self._deferred is not None:
            self._deferred.append(partial(self._count, {bucket: 1}))
            return
        if self._uncounted is None:
            self._count({bucket: 1})
            return
        self._uncounted[bucket] += 1
        self._captured[bucket] += 1
        if bucket.data.size > 1 and self._captured[bucket] == len(bucket.parameters):
            self._cut_graph()

    def _cut_graph(self) -> None:
        """Cut the graph that is being captured, so that each replay counts here the gradients since the last cut."""
        if self._uncounted:
            self._backend.outside_graph(partial(self._count, self._uncounted))
            self._uncounted = Counter()

    def _count(self, gradients: dict[Bucket, int]) -> None:
        """Count this many more gradients in each bucket, and begin to reduce, in order, those that are full."""
        for bucket, count in gradients.items():
            bucket.count(count)
        while self._sent < len(self._due) and self._due[self._sent].is_full:
            self._send_next()

    def _send_next(self) -> None:
        """Begin to reduce the next bucket, and let the one before it free its memory."""
        self._due[self._sent].reduce()
        if self._sent:
            self._due[self._sent - 1].make_room()
        self._sent += 1
