"""A model's weights as other libraries hold them: projections apart, and every matrix as [outputs, inputs]."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.model.positions import Sinusoids

SUBLAYERS = {
    "encoder": ("self_attention", "feed_forward"),
    "decoder": ("self_attention", "cross_attention", "feed_forward"),
}
SIDES = {"encoder": "source", "decoder": "target"}


def fuse(matrices: Sequence[np.ndarray], groups: int) -> np.ndarray:
    """One matrix, with its rows in order of head (or of unit), as our layers have them."""
    return np.concatenate([m.reshape(groups, -1, m.shape[1]) for m in matrices], axis=1).reshape(
        -1, matrices[0].shape[1]
    )


def _unfuse(fused: np.ndarray, groups: int, parts: int) -> list[np.ndarray]:
    return [part.reshape(-1, *fused.shape[1:]) for part in np.split(fused.reshape(groups, -1), parts, axis=1)]


class Affine(NamedTuple):
    """A projection or a norm. A bias that the model lacks is zeros."""

    weight: np.ndarray
    bias: np.ndarray


class Sublayer(NamedTuple):
    stack: str
    layer: int
    kind: str
    norm: Affine
    projections: list[Affine]  # query, key, value and output; or gate (if any), up and down


class Weights:
    """For models whose keys and values are of one size. Attention is to be scaled as in the paper."""

    def __init__(self, folder: ModelFolder) -> None:
        self._tensors, self.model = folder.weights, folder.card.model

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors.read(name).reshape(self._tensors.index.tensors[name].shape)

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
            return Sinusoids(self.model.max_positions, self.model.d_model).table.numpy()
        table = self[f"positions.{SIDES[stack]}.weight"]
        return table.T if self.model.positions == "relative" else table

    def affine(self, name: str, transposed: bool = False) -> Affine:
        weight = self[f"{name}.weight"].T if transposed else self[f"{name}.weight"]
        has_bias = f"{name}.bias" in self._tensors.index.tensors
        return Affine(weight, self[f"{name}.bias"] if has_bias else np.zeros(len(weight), np.float32))

    def sublayers(self) -> Iterator[Sublayer]:
        for stack, kinds in SUBLAYERS.items():
            for layer in range(getattr(self.model, f"{stack}_layers")):
                for kind in kinds:
                    norm = self.affine(f"{stack}.{layer}.norms.{kind}")
                    yield Sublayer(stack, layer, kind, norm, self._projections(f"{stack}.{layer}.{kind}", kind))

    def _projections(self, name: str, kind: str) -> list[Affine]:
        def apart(part: str, groups: int, parts: int) -> list[Affine]:
            return list(map(Affine, *(_unfuse(values, groups, parts) for values in self.affine(f"{name}.{part}"))))

        model = self.model
        if kind == "feed_forward":
            return [*apart("up", model.d_ff, 1 + model.is_gated), self.affine(f"{name}.down", transposed=True)]
        if kind == "self_attention":
            query, *rest = apart("qkv", model.heads, 3)
        else:
            query, rest = self.affine(f"{name}.q"), apart("kv", model.heads, 2)
        gain = 1.0 if model.scale_attention else model.key_size**0.5
        return [query._replace(weight=query.weight * gain), *rest, self.affine(f"{name}.out", transposed=True)]
