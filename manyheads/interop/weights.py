"""A model's weights as other libraries hold them: projections apart, and every matrix as [outputs, inputs].

Their names follow from the model's description. A fused matrix gives way to its parts, such as
`encoder.0.self_attention.query.weight` and `decoder.1.feed_forward.gate.weight`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.model.description import Description, describe
from manyheads.model.structure import SIDES
from manyheads.parallel.parameters import placement_of


class _Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    parts: dict[str, int]  # their names, and the rows that each has in turn
    is_transposed: bool


def _stored(model: Description) -> Iterator[_Stored]:
    for name, parameter in model.outline.named_parameters():
        owner, _, kind = name.rpartition(".")
        module, shape = model.outline.get_submodule(owner), placement_of(parameter).shape
        parts = {
            f"{owner.rpartition('.')[0]}.{part}.{kind}": rows for part, rows in getattr(module, "parts", {}).items()
        }
        yield _Stored(name, shape, parts or {name: 0}, kind == "weight" and getattr(module, "is_transposed", False))


def fused(model: Description, read: Callable[[str], np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Our tensors, from `read` of each name apart. One of another shape than the model's raises a ValueError."""
    for name, shape, parts, is_transposed in _stored(model):
        if len(parts) > 1:
            by_turn = [read(part).reshape(-1, rows, *shape[1:]) for part, rows in parts.items()]
            values = np.concatenate(by_turn, axis=1).reshape(-1, *shape[1:])
        else:
            values = read(*parts).T if is_transposed else read(*parts)
        if values.shape != shape:
            raise ValueError(f"{name} is {list(values.shape)}, and not {list(shape)}")
        yield name, values


class Weights:
    """Queries come scaled for attention that divides by sqrt(d_k), as the paper's does."""

    def __init__(self, folder: ModelFolder) -> None:
        self._tensors, self.model = folder.weights, folder.card.model
        self.description = describe(self.model, folder.card.vocab_size)
        self.names = {part: stored for stored in _stored(self.description) for part in stored.parts}

    def __getitem__(self, name: str) -> np.ndarray:
        stored = self.names[name]
        values = self._tensors.read(stored.name).reshape(stored.shape)
        if len(stored.parts) > 1:
            owners = np.repeat(list(stored.parts), list(stored.parts.values()))
            values = values[np.resize(owners == name, len(values))]
        if name.endswith(".query.weight") and not self.model.scale_attention:
            return values * self.model.key_size**0.5
        return values.T if stored.is_transposed else values

    def bias(self, module: str) -> np.ndarray:
        """Zeros, if the model has none there."""
        if f"{module}.bias" in self.names:
            return self[f"{module}.bias"]
        return np.zeros(len(self[f"{module}.weight"]), np.float32)

    @property
    def input_scale(self) -> float:
        return self.model.d_model**0.5 if self.model.scale_embeddings else 1.0

    @property
    def output_scale(self) -> float:
        return self.model.d_model**-0.5 if self.model.scale_output else 1.0

    def matrix(self, role: str) -> np.ndarray:
        return self[f"embeddings.{self.model.matrix_of(role)}.weight"]

    def positions(self, stack: str) -> np.ndarray:
        """[places, d_model] to add to the embeddings, or a relative bias as [buckets, heads]."""
        if self.model.positions == "sinusoidal":
            return self.description.outline.positions[SIDES[stack]].table.numpy()  # type: ignore[operator]
        return self[f"positions.{SIDES[stack]}.weight"]
