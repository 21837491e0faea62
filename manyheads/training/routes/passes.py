"""The trial of CUDA graphs against eager passes, on whole steps of the real engine whose updates are refused."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from manyheads.backends.gpus import GRAPH_MEMORY_FACTOR, capture_obstacle, exchange_obstacle
from manyheads.data.loader.stream import MicroBatch, StepCounts
from manyheads.errors import Failure, first_line_of
from manyheads.model.batch import Batch
from manyheads.model.static_batch import StaticBatch
from manyheads.parallel.engine import RunPass
from manyheads.training.routes.trial import Trial, difference, pass_tokens, random_examples, random_lengths
from manyheads.training.trainer import Trainer

# A replay launches the same kernels as the eager pass. But flash attention's backward pass adds in any order.
_LOSS_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.05
_PROOF_TOKENS = 256
_SAMPLED = 1 << 16  # values of each bucket's gradient that are compared
_LOSS_SCALE = 256.0  # for fp16: low enough for any healthy model not to overflow


def obstacle(trainer: Trainer) -> str | None:
    """Return why this run's passes cannot be captured, or None. Every rank must call this, and gets one answer."""
    config = trainer.config
    grid = trainer.grid
    attention = trainer.attention
    reason = capture_obstacle(config, config.parallel.zero)
    if not reason and (attention.longest_packed < trainer.longest or attention.needs_tiles(trainer.longest)):
        reason = "attention is padded anew for each batch"
    if not reason and trainer.manifest.further_arrays:
        reason = f"the examples have {trainer.manifest.further_arrays[0]}, which a static batch has no place for"
    if not reason and trainer.has_foreign_hooks:
        reason = "a callback has put hooks on the model"
    reason = reason or exchange_obstacle(grid.tensor.size, grid.backend.collectives)
    if not reason and grid.backend.free_memory() < GRAPH_MEMORY_FACTOR * grid.backend.transient_memory():
        reason = "the GPU lacks the memory to keep a pass's activations from step to step"
    return next(filter(None, grid.world.gather(reason)), None)


class PassesTrial(Trial):
    """The trial of CUDA graphs against eager passes.

    It needs the weights loaded, and leaves them and the optimizer as they were.
    """

    name = "passes"
    routes = ("graphs", "eager")

    def take(self, route: str) -> None:
        super().take(route)
        self.trainer.use_graphs(route == "graphs")

    def before_going_on(self, route: str, error: Exception) -> None:
        """Raise a `Failure`, since training cannot go on after an error in this trial.

        A capture that fails does not raise. Any other error has left the engine in the middle of a step.
        """
        raise Failure(
            f"the trial of CUDA graphs failed on rank {self.trainer.grid.world.rank} with {first_line_of(error)}. "
            "Set train.graphs=false to train without them, and please report this line"
        ) from error

    def fault(self, route: str) -> str | None:
        """Return how a replayed step differs from an eager one, or None if it does not.

        Capture on one batch, and replay on another that differs from it in all but its size.
        """
        self.take(route)
        trainer = self.trainer
        passes = self.trainer.captured_passes
        assert passes
        lengths = random_lengths(trainer, min(_PROOF_TOKENS, pass_tokens(trainer)), seed=0)
        with self._loss_scale(2 * _LOSS_SCALE):
            expected_loss, expected_gradients = self._step(lengths[::-1], 2, passes.eagerly)
        with self._loss_scale(_LOSS_SCALE):
            self._step(lengths, 1, passes)
        passes.capture_new_sizes()
        with self._loss_scale(2 * _LOSS_SCALE):
            loss, gradients = self._step(lengths[::-1], 2, passes)
        failure = passes.failure
        passes.forget()
        if failure:
            return f"a capture failed with {failure}"
        if not expected_gradients:
            return "the plain route's gradient is not finite, so there is nothing to compare with"
        return difference(loss, expected_loss, _LOSS_TOLERANCE) or difference(
            gradients, expected_gradients, _GRADIENT_TOLERANCE
        )

    def seconds(self, route: str) -> float:
        self.take(route)
        lengths = random_lengths(self.trainer, pass_tokens(self.trainer), seed=0)
        batches = self._batches(lengths, 1)
        run_pass = self.trainer.captured_passes

        def step() -> None:
            self.trainer.engine.step(batches, 0.0, lambda *_: False, run_pass)
            if run_pass:
                run_pass.capture_new_sizes()

        with self._loss_scale(_LOSS_SCALE):
            return self.backend.seconds_of(step)

    def _batches(self, lengths: np.ndarray, number: int) -> list[Batch | StaticBatch]:
        """Return the micro-batches of a step that fills the pipeline. Their offsets and shares follow `number`."""
        trainer = self.trainer
        tokens = int(lengths.sum(axis=0).max())
        share = trainer.config.train.batch_tokens / trainer.grid.data.size
        passes = min(trainer.config.parallel.stages, math.ceil(share / pass_tokens(trainer)))
        step_tokens = number * passes * trainer.grid.data.size * tokens
        batches = []
        for offset in range(number, number + passes * tokens, tokens):
            micro = MicroBatch(random_examples(trainer, lengths, seed=offset), offset, offset)
            batches.append(trainer.batch(micro, number, StepCounts(step_tokens, step_tokens, 1)))
            batches[-1].sums.gradient_scale = trainer.engine.gradient_scale
        return batches

    def _step(self, lengths: np.ndarray, number: int, run_pass: RunPass) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return a step's loss and logged means, and samples of its gradient, which are none if that is not finite."""
        engine = self.trainer.engine
        samples: dict[str, Tensor] = {}

        def sample_and_refuse(*_: object) -> bool:
            for bucket, partition in enumerate(engine.state.optimizer.partitions):
                assert partition.grad is not None
                stride = len(partition) // _SAMPLED | 1  # odd, so that it meets every column
                samples[f"the gradient of bucket {bucket}"] = partition.grad[::stride].clone()
            return False

        batches = self._batches(lengths, number)
        result = engine.step(batches, 0.0, sample_and_refuse, run_pass)
        return {"the loss": result.loss, **batches[-1].sums.means}, samples

    @contextmanager
    def _loss_scale(self, scale: float) -> Iterator[None]:
        """Set fp16's loss scale for the block, and then restore it and the optimizer's count of updates."""
        state = self.trainer.engine.state
        updates = state.optimizer.updates
        before = state.loss_scale
        state.restart(updates, before | {"cur_scale": scale})
        try:
            yield
        finally:
            state.restart(updates, before)
