"""Steps of decoding that are replayed from a CUDA graph.

A graph serves a run of steps of one batch. In those a sentence that is done keeps its rows, and is decoded for nothing.
"""

import logging
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from manyheads.backends.gpus import exchange_obstacle, model_capture_obstacle
from manyheads.backends.graphs import Recorder, Recording
from manyheads.config.resolved import ModelSpec
from manyheads.errors import first_line_of
from manyheads.model.attention.static_cache import StaticCache
from manyheads.parallel.grid import Grid
from manyheads.parallel.group import Group

log = logging.getLogger(__name__)

STEPS_A_GRAPH = 32  # more would save captures, but each step attends over the room for all of them
_PROOF_STEPS = 3  # the first runs on the values that were captured, so only the others can show a stale one
_TOLERANCE = 1e-4  # of a log-probability. A replay launches the same kernels as the eager step


class DecodingGraphs:
    """What a model's batches share: the graphs' memory, and whether replays have proved right."""

    def __init__(self, recorder: Recorder, tensor: Group, device: torch.device) -> None:
        self.recorder = recorder
        self.pool = recorder.new_pool()
        self.steps_to_prove = _PROOF_STEPS
        self.is_on = True
        self._tensor = tensor
        self._device = device

    @classmethod
    def of(cls, model: ModelSpec, grid: Grid, lockstep: Group) -> Self | None:
        """Return them if this device has graphs and they can serve this model. If they cannot, the log says why."""
        if not (grid.backend.recorder and model.decoder_layers):
            return None
        obstacles = {
            "a pipeline's stages wait for one another": grid.pipeline.size > 1,
            "the data ranks exchange weights or tokens": lockstep.size > 1,
            "model.window chooses keys on the host": model.has_windows,
        }
        reason = model_capture_obstacle(model) or exchange_obstacle(grid.tensor.size, grid.backend.collectives)
        reason = reason or next((text for text, holds in obstacles.items() if holds), None)
        if reason:
            log.info("Decoding without CUDA graphs, because %s", reason)
            return None
        return cls(grid.backend.recorder, grid.tensor, grid.device)

    def agree_on(self, fault: str | None) -> None:
        """Turn the graphs off on every rank of the model, if any has found a fault."""
        if self._tensor.table([float(fault is not None)], self._device).any():
            self.is_on = False
            log.warning(
                "Turned off CUDA graphs for decoding. It goes on without them; please report this line. %s (torch %s)",
                *(fault or "Another rank found a fault", torch.__version__),
            )


class ReplayedSteps:
    """`step(tokens, parents)` is one step on the cache, for all of its hypotheses, to their log-probabilities."""

    def __init__(
        self,
        graphs: DecodingGraphs,
        cache: StaticCache,
        step: Callable[[Tensor, Tensor], Tensor],
        sentences: int,
        width: int,
        device: torch.device,
    ) -> None:
        self.cache = cache
        self._graphs = graphs
        self._step = step
        self._width = width
        self._steps_left = STEPS_A_GRAPH
        self.rows = torch.arange(sentences, device=device)  # of the sentences that go on
        self._slots = torch.arange(sentences * width, device=device)  # of their hypotheses
        self._last_slots = self._slots  # of the hypotheses of the last step, which `parents` count
        self._tokens = torch.zeros_like(self._slots)
        self._parents = self._slots.clone()
        self._recorded: tuple[Recording, Tensor] | None = None

    def keep(self, sentences: Tensor) -> None:
        self.rows = self.rows[sentences]
        self._slots = self._slots.view(-1, self._width)[sentences].flatten()

    def can_take(self, parents: Tensor) -> bool:
        return self._steps_left > 0 and self._graphs.is_on and len(parents) == len(self._slots)

    def in_the_cache(self, parents: Tensor) -> Tensor:
        """Renumber parents from the hypotheses that went on to all those of the cache."""
        return self._last_slots[parents]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        self._tokens.index_copy_(0, self._slots, tokens)
        self._parents.index_copy_(0, self._slots, self.in_the_cache(parents))
        self._last_slots = self._slots
        self._steps_left -= 1
        log_probs = self._proved() if self._graphs.steps_to_prove else self._replayed()
        return log_probs.index_select(0, self._slots)

    def _eager(self) -> Tensor:
        return self._step(self._tokens, self._parents)

    def _capture(self) -> None:
        """It runs nothing, so after a failure the step can still be taken eagerly."""
        fault = None
        try:
            self._recorded = self._graphs.recorder.capture(self._eager, self._graphs.pool)
        except Exception as error:
            fault = f"A capture failed with {first_line_of(error)}"
        self._graphs.agree_on(fault)

    def _replayed(self) -> Tensor:
        if not self._recorded:
            self._capture()
        if not (self._recorded and self._graphs.is_on):
            return self._eager()
        recording, log_probs = self._recorded
        recording.replay()
        return log_probs

    def _proved(self) -> Tensor:
        """Take the step by the graph, and then again eagerly, which overwrites whatever the graph has cached."""
        self._graphs.steps_to_prove -= 1
        before = [tensor.clone() for tensor in self.cache.state]
        found = self._replayed()
        torch._foreach_copy_(self.cache.state, before)
        expected = self._eager()
        if self._graphs.is_on:
            is_same = found.isclose(expected, rtol=0, atol=_TOLERANCE, equal_nan=True).all()
            self._graphs.agree_on(None if is_same else "A replayed step differs from the eager one")
        return expected
