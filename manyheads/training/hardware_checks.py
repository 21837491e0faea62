"""Taking steps on hardware that may lie. Bad data gives the same outlier each time, and a bad device does not."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.errors import NodeFault
from manyheads.parallel.engine import StepResult
from manyheads.training.memory_checks import MemoryChecks
from manyheads.training.supervision import node_name
from manyheads.training.trainer import Step, Trainer

log = logging.getLogger(__name__)

_FEWEST_PARAMETERS_ON_A_GPU = 300_000_000  # a smaller model's step is so short that the checks' launches would show
_FEWEST_RECENT_STEPS = 4
_DOUBTFUL = 1.5  # times the largest recent gradient norm
_SAME = 0.02  # the most by which the norms of two computations of one step differ, in any precision
_MOST_TRIES = 3
_FEWEST_STEPS_TO_BLAME = 5  # in fewer, bad examples might fall to the same rank by chance


class _Try(NamedTuple):
    """One computation of a step."""

    norm: float  # of the whole gradient
    own_squares: list[Tensor]  # of this rank's gradients, before they were summed with the others'

    @property
    def own_norm(self) -> float:
        return math.sqrt(sum(map(float, self.own_squares)))


class UncheckedSteps:
    """The way to take steps where `train.check_hardware` is off. `CheckedSteps` says what each method is for."""

    fault: NodeFault | None = None

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def update(self, step: Step, recent_norms: Sequence[float]) -> StepResult:
        return self._trainer.update(step)

    def seal(self) -> None:
        pass

    def votes(self) -> Tensor:
        return torch.zeros(0, device=self._trainer.grid.device)

    def memory_fault(self, step: int) -> NodeFault:
        raise NotImplementedError

    def check_at_rest(self, step: int) -> None:
        pass


class CheckedSteps(UncheckedSteps):
    """The way to take steps with the memory checked before each update, and with a doubtful one computed again.

    `fault` is set, on every rank alike, once a node has been seen to compute a step wrongly. That step was put right.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._memory = MemoryChecks(trainer)
        self._has_inspected = False
        self._not_finite: list[set[int]] = []  # the ranks whose own gradient was not, in each such step in a row

    def update(self, step: Step, recent_norms: Sequence[float]) -> StepResult:
        """Take a step, as `Trainer.update` does. One that is an outlier counts only once two computations agree."""
        trainer = self._trainer
        state = trainer.engine.state
        limit = _DOUBTFUL * max(recent_norms) if len(recent_norms) >= _FEWEST_RECENT_STEPS else math.inf
        before = (state.optimizer.updates, state.loss_scale)
        tries: list[_Try] = []
        self._has_inspected = False

        def is_believed(norm: float) -> bool:
            return any(_are_alike(norm, earlier.norm) for earlier in tries)

        def may_update(norm: float) -> bool:
            self._inspect()
            return is_believed(norm) if tries else norm <= limit

        while True:
            with state.own_gradients() as own_squares:
                trainer.may_update = may_update
                result = trainer.update(step)
                trainer.may_update = None
            self._inspect()
            is_an_overflow = bool(state.loss_scale) and not result.is_finite  # which fp16 has all the time
            is_settled = result.applied or is_an_overflow or is_believed(result.grad_norm)
            tries.append(_Try(result.grad_norm, own_squares))
            if is_settled or len(tries) == _MOST_TRIES:
                break
            state.restart(*before)
            for batch in step.batches:
                batch.sums.clear()
        if len(tries) == _MOST_TRIES:
            self._blame(step.number, tries)
        if result.is_finite or is_an_overflow:
            self._not_finite.clear()
        else:
            self._blame_if_always_the_same(step.number, tries[-1])
        return result

    def _inspect(self) -> None:
        """Check the memory, once in a step."""
        if not self._has_inspected:
            self._memory.inspect()
        self._has_inspected = True

    def _blame(self, step: int, tries: list[_Try]) -> None:
        """Name the ranks whose own gradient was not the same in all the computations of a step.

        If no two of those agree, the step was not applied, and a node that is to blame ends the launch at once.
        """
        *earlier, last = tries
        wrong = [each for each in earlier if not _are_alike(each.norm, last.norm)]
        suspects = self._suspects(any(not _are_alike(each.own_norm, last.own_norm) for each in wrong))
        places = _places(suspects) or "the network"
        is_one_node = len(set(suspects.values())) == 1
        if len(wrong) == 1:
            message = (
                f"step {step} had a gradient norm of {wrong[0].norm:.3g} once, and of {last.norm:.3g} twice, which was "
                f"used: suspect {places}"
            )
            if is_one_node:
                self.fault = NodeFault(message, list(suspects), is_certain=True)
        else:
            message = f"step {step} had another gradient each time that it was computed: suspect {places}"
            if 0 < len(suspects) < self._trainer.grid.world.size:
                raise NodeFault(message, list(suspects), is_certain=is_one_node)
            message += ", or a layer whose results vary by themselves (train.check_hardware)"
        log.warning("%s", message)

    def _blame_if_always_the_same(self, step: int, attempt: _Try) -> None:
        """Raise if the run is about to count as diverged, though only the same few ranks' gradients are not finite."""
        suspects = self._suspects(not math.isfinite(attempt.own_norm))
        self._not_finite.append(set(suspects))
        count = len(self._not_finite)
        is_always = all(ranks == set(suspects) for ranks in self._not_finite)
        are_few = 0 < 2 * len(suspects) <= self._trainer.grid.world.size
        if is_always and are_few and count >= max(self._trainer.plan.train.max_skipped_steps, _FEWEST_STEPS_TO_BLAME):
            raise NodeFault(
                f"for {count} steps in a row, up to step {step}, a gradient was not finite only on {_places(suspects)}",
                list(suspects),
                is_certain=len(set(suspects.values())) == 1,
            )

    def _suspects(self, is_one: bool) -> dict[int, str]:
        """Return the node of each rank that says that it is a suspect, by rank. Every rank must call this."""
        answers = self._trainer.grid.world.gather((node_name(), is_one))
        return {rank: node for rank, (node, is_a_suspect) in enumerate(answers) if is_a_suspect}

    def seal(self) -> None:
        """Note that the state, as it is now, is what the next step must find."""
        self._memory.seal()

    def votes(self) -> Tensor:
        """Return some numbers whose sums over all ranks are 0, unless the last step found a rank's memory changed."""
        return self._memory.votes()

    def memory_fault(self, step: int) -> NodeFault:
        """Return the fault that the votes have shown. Every rank must call this."""
        return self._memory.fault(step)

    def check_at_rest(self, step: int) -> None:
        """Raise if a rank's memory has changed since the seal, so that it is not saved. Every rank must call this."""
        self._memory.inspect()
        if self._trainer.grid.world.sum_(self.votes()).any():
            raise self.memory_fault(step)


def steps_for(trainer: Trainer) -> UncheckedSteps:
    """Return the way to take steps that `train.check_hardware` asks for."""
    is_checked = trainer.config.train.check_hardware
    if is_checked == "auto":
        is_large = trainer.description.parameter_count() >= _FEWEST_PARAMETERS_ON_A_GPU
        is_checked = trainer.grid.backend.on_host or is_large
    return CheckedSteps(trainer) if is_checked else UncheckedSteps(trainer)


def _places(nodes: dict[int, str]) -> str:
    """Return a phrase that names the first few of these ranks, each with its node."""
    return ", ".join(f"rank {rank} on node {nodes[rank]}" for rank in list(nodes)[:4])


def _are_alike(one: float, other: float) -> bool:
    """Return whether two norms are the same but for rounding, or neither is finite."""
    return math.isclose(one, other, rel_tol=_SAME) or not (math.isfinite(one) or math.isfinite(other))
