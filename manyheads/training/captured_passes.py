"""A stage's forward and backward pass, captured as CUDA graphs once for each size of batch, and then replayed."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from manyheads.backends.graphs import Pool, Recording
from manyheads.errors import first_line_of
from manyheads.model.aux_losses import RunningSums
from manyheads.model.batch import Batch
from manyheads.model.static_batch import PassSize, StaticBatch
from manyheads.model.transformer import Transformer
from manyheads.parallel.buckets import Reducer
from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)

MOST_SIZES = 128  # each graph takes some of the driver's memory. A batch of a further size is run eagerly

Unpack = Callable[[StaticBatch, Tensor, RunningSums], Batch]


@dataclass
class _Pass:
    """The graphs for one size, and the tensors that they read and write."""

    values: Tensor
    gradient_scale: Tensor
    carried: Tensor
    carried_gradient: Tensor
    output: Tensor
    output_gradient: Tensor
    forward: Recording = field(default_factory=Recording)
    backward: Recording = field(default_factory=Recording)
    tags: list[str] = field(default_factory=list)  # of the means that it logs
    sums: Tensor | None = None  # those means, and then the sum of its aux losses


class _Slot:
    """The memory of one micro-batch, from its forward pass to its backward pass. A pipeline has several under way.

    Its graphs never run at the same time, so they share all of it.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.passes: dict[PassSize, _Pass] = {}
        self.first_seen: dict[PassSize, StaticBatch] = {}  # the batches that have run here eagerly, by their sizes
        self.is_busy = False
        self._buffers: dict[str, Tensor] = {}

    def release(self, _gradient: Tensor | None = None) -> None:
        """Mark the slot as free for another micro-batch. This also serves as a gradient hook."""
        self.is_busy = False

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the start of the buffer with this name. If it must grow, earlier graphs keep the old one."""
        size = torch.Size(shape).numel()
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.zeros(size, dtype=dtype, device=device)
        return self._buffers[name][:size].view(shape)


class CapturedPasses:
    """A stand-in for the model that replays a pass as a CUDA graph, where it has one for the batch's size.

    Call it as the engine calls the model, with a `StaticBatch`, and call `capture_new_sizes` between steps.

    A batch that has no graph runs eagerly with its padding, and so compiles and loads whatever a capture will need.
    That launches the same kernels, so a resumed run gets the same bits, whichever graphs it has captured by then.
    """

    def __init__(self, model: Transformer, reducer: Reducer, grid: Grid, unpack: Unpack, dtype: torch.dtype) -> None:
        assert grid.backend.recorder
        self._model = model
        self._reducer = reducer
        self._grid = grid
        self._recorder = grid.backend.recorder
        self._unpack = unpack
        self._dtype = dtype
        self._slots: dict[int, list[_Slot]] = defaultdict(list)  # by the number of this rank's stage
        self._sizes: set[PassSize] = set()
        self.failure: str | None = None  # why a capture failed. No other is tried after that
        self.logs_failure = False

    def forget(self) -> None:
        """Drop the graphs, because a setting that they hold has changed."""
        self._slots.clear()
        self._sizes.clear()

    def __call__(self, batch: StaticBatch, carried: Tensor | None, virtual_stage: int) -> Tensor:
        """Run a stage's forward pass: by its graph if there is one, or else eagerly, noting its size for capture."""
        slot = self._free_slot(virtual_stage)
        if batch.size in slot.passes:
            slot.is_busy = True
            # The first stage is handed nothing, and autograd calls `backward` only for an input that needs a gradient.
            stage_input = torch.empty(0, device=batch.values.device, requires_grad=True) if carried is None else carried
            return _Replayed.apply(stage_input, batch, slot)
        if self.failure is None and (batch.size in self._sizes or len(self._sizes) < MOST_SIZES):
            self._sizes.add(batch.size)
            slot.first_seen[batch.size] = batch
        output = self.eagerly(batch, carried, virtual_stage)
        if output.requires_grad:
            slot.is_busy = True
            output.register_hook(slot.release)
        return output

    def eagerly(self, batch: StaticBatch, carried: Tensor | None, virtual_stage: int) -> Tensor:
        """Run a stage's forward pass on the padded batch, without a graph."""
        return self._model(self._unpack(batch, batch.values, batch.sums), carried, virtual_stage=virtual_stage)

    def capture_new_sizes(self) -> None:
        """Capture the passes that the last step ran eagerly. Every rank of a tensor group must call this.

        NCCL needs all of a group's ranks to replay an exchange if one does, so they keep the graphs only if all can.
        """
        pending = [
            (virtual_stage, slot) for virtual_stage, slots in self._slots.items() for slot in slots if slot.first_seen
        ]
        if not pending:
            return
        self._recorder.make_room()
        captured = []
        try:
            for virtual_stage, slot in pending:
                for size in sorted(slot.first_seen, reverse=True):  # a smaller one can reuse a larger one's memory
                    captured.append((slot, size, self._capture(slot, slot.first_seen[size], virtual_stage)))
        except Exception as error:  # a capture runs nothing, so it has left the model and the engine as they were
            self._note_failure(first_line_of(error))
        for _, slot in pending:
            slot.first_seen.clear()
        if self._grid.tensor.table([float(self.failure is not None)], self._grid.device).any():
            self.failure = self.failure or "an error on another rank of this tensor group"
            return
        for slot, size, graphs in captured:
            slot.passes[size] = graphs

    def _note_failure(self, failure: str) -> None:
        """Record why a capture failed, so that no other is tried, and drop any gradients that it left."""
        self.failure = failure
        self._model.zero_grad()
        if self.logs_failure:  # as an error, since that is all that other ranks than the first can log
            rank = self._grid.world.rank
            log.error(
                "A capture failed on rank %d with %s. New sizes of batch go on without CUDA graphs", rank, failure
            )

    def _free_slot(self, virtual_stage: int) -> _Slot:
        """Return a slot of this stage that no micro-batch is using, adding one if need be."""
        slots = self._slots[virtual_stage]
        if all(slot.is_busy for slot in slots):
            slots.append(_Slot(self._recorder.new_pool()))
        return next(slot for slot in slots if not slot.is_busy)

    def _capture(self, slot: _Slot, batch: StaticBatch, virtual_stage: int) -> _Pass:
        """Capture a stage's forward and backward pass for this batch's size, in the slot's memory."""
        device = batch.values.device
        input_shape, handed_on_shape = self._model.carried_shapes(batch, virtual_stage)
        is_last = "output" in self._model.stages[virtual_stage].roles
        output_shape = () if is_last else handed_on_shape
        output_dtype = torch.float32 if is_last else self._dtype
        captured = _Pass(
            values=slot.buffer("values", batch.values.shape, torch.int64, device).copy_(batch.values),
            gradient_scale=slot.buffer("gradient_scale", (), torch.float32, device),
            carried=slot.buffer("carried", input_shape, self._dtype, device),
            carried_gradient=slot.buffer("carried_gradient", input_shape, self._dtype, device),
            output=slot.buffer("output", output_shape, output_dtype, device),
            output_gradient=slot.buffer("output_gradient", output_shape, output_dtype, device),
        )
        carried = captured.carried.detach().requires_grad_() if len(captured.carried) else None

        def forward() -> Tensor:
            sums = RunningSums(gradient_scale=captured.gradient_scale)
            output = self._model(self._unpack(batch, captured.values, sums), carried, virtual_stage=virtual_stage)
            captured.output.copy_(output.detach())
            captured.tags = list(sums.means)
            captured.sums = torch.stack([*sums.means.values(), captured.gradient_scale.new_zeros(()) + sums.loss])
            return output

        def backward() -> None:
            with self._reducer.capturing():
                output.backward(captured.output_gradient)
                if carried is not None and carried.grad is not None:
                    captured.carried_gradient.copy_(carried.grad)

        captured.forward, output = self._recorder.capture(forward, slot.pool)
        if output.requires_grad:  # or else everything up to here is frozen
            captured.backward, _ = self._recorder.capture(backward, slot.pool)
        return captured


class _Replayed(torch.autograd.Function):
    """The autograd function whose forward and backward passes replay a slot's graphs.

    Whatever leaves a slot is copied, since the slot's next replay overwrites it.
    """

    @staticmethod
    def forward(ctx: Any, carried: Tensor, batch: StaticBatch, slot: _Slot) -> Tensor:
        captured = slot.passes[batch.size]
        ctx.captured = captured
        ctx.slot = slot
        captured.values.copy_(batch.values)
        captured.gradient_scale.fill_(batch.sums.gradient_scale)
        if len(carried):
            captured.carried.copy_(carried)
        captured.forward.replay()
        assert captured.sums is not None
        *means, loss = captured.sums.clone()
        batch.sums.take_in(dict(zip(captured.tags, means, strict=True)), loss)
        return captured.output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        captured = ctx.captured
        captured.output_gradient.copy_(grad)
        captured.backward.replay()
        ctx.slot.release()
        carried_gradient = captured.carried_gradient.clone() if len(captured.carried) else None
        return carried_gradient, None, None
