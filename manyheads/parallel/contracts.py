"""What the engine asks of the packages above it, which it cannot import."""

from collections.abc import Hashable
from typing import Protocol, TypeVar

from torch import Tensor

from manyheads.parallel.parameters import Placement


class Treatment(Hashable, Protocol):
    """How some parameters are updated. Those with equal treatments may share a flat tensor."""

    @property
    def is_whole(self) -> bool:
        """Whether the optimizer takes their matrices whole, and not as shards."""


AnyTreatment = TypeVar("AnyTreatment", bound=Treatment)


class WholeMatrixOptimizer(Protocol):
    """The part of an optimizer that works on whole matrices."""

    def matrix_state(self, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        """Return the names and shapes of what `direction` keeps for a matrix."""

    def direction(self, gradient: Tensor, state: dict[str, Tensor], count: int) -> Tensor:
        """Return what is to be subtracted from a matrix, before the learning rate."""


class Updater(Protocol[AnyTreatment]):
    """The engine's view of `optim.update_rule.UpdateRule`."""

    @property
    def optimizer(self) -> WholeMatrixOptimizer:
        """The optimizer that the run has chosen."""

    @property
    def clip_norm(self) -> float | None:
        """The global norm to which larger gradients are scaled down."""

    def is_frozen(self, name: str, placement: Placement) -> bool:
        """Return whether this parameter stays as it starts."""

    def treatment(self, name: str, placement: Placement) -> AnyTreatment:
        """Return how this parameter is updated."""

    def state(self, treatment: AnyTreatment) -> tuple[str, ...]:
        """Return the names of what is kept for each weight with this treatment."""

    def step(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Tensor]],
        lr: float,
        treatment: AnyTreatment,
        count: int,
    ) -> None:
        """Update some shards that have one treatment."""
