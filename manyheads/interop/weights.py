"""A model's weights as other libraries hold them: projections and experts apart, and matrices as [outputs, inputs].

Their names follow from the model's description. A fused matrix gives way to its parts, such as
`encoder.0.self_attention.query.weight` and `decoder.1.feed_forward.experts.7.gate.weight`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from manyheads.checkpoint import tensors
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.tensors import TensorShard
from manyheads.data.tokenizers.base import Tokenizer
from manyheads.data.tokenizers.hugging_face import HuggingFace
from manyheads.model.description import Description, describe
from manyheads.model.feed_forward.experts import BIAS_GAIN
from manyheads.model.positions.sinusoidal import Sinusoids
from manyheads.model.structure import SIDES
from manyheads.parallel.lora import is_factor, projection_of
from manyheads.parallel.names import HEAD
from manyheads.parallel.parameters import placement_of

KEPT = "kept."  # before the other library's name for a tensor that is stored only to be handed back


class _Stored(NamedTuple):
    """A parameter, or one expert's part of it."""

    name: str
    start: int
    shape: tuple[int, ...]
    parts: dict[str, int]  # their names, and the rows that each has in turn
    is_transposed: bool


def _stored(model: Description) -> Iterator[_Stored]:
    for name, parameter in model.outline.named_parameters():
        path, _, kind = name.rpartition(".")
        (owner, dot, own), module, placement = (
            path.rpartition("."),
            model.outline.get_submodule(path),
            placement_of(parameter),
        )
        parts = getattr(module, "parts", None) or {own: 1}
        is_transposed, shape = (
            kind == "weight" and getattr(module, "is_transposed", False),
            placement.shape[placement.is_expert :],
        )
        for expert in range(placement.shape[0] if placement.is_expert else 1):
            prefix = f"{owner}.experts.{expert}." if placement.is_expert else owner + dot
            names = {f"{prefix}{part}.{kind}": rows for part, rows in parts.items()}
            yield _Stored(name, expert * math.prod(shape), shape, names, is_transposed)


def hf_order(tokenizer: Tokenizer) -> list[int]:
    """The other library's id for each of ours."""
    return tokenizer.bundle.order if isinstance(tokenizer, HuggingFace) else list(range(len(tokenizer)))


def is_by_token(name: str) -> bool:
    return name.startswith("embeddings.") and not name.startswith(HEAD)


def fused(model: Description, read: Callable[[str], np.ndarray], order: Sequence[int]) -> Iterator[TensorShard]:
    """Our tensors, from `read` of each name apart. One of another shape than the model's raises a ValueError."""

    def values_of(stored: _Stored) -> np.ndarray:
        name, _, shape, parts, is_transposed = stored
        if len(parts) > 1:
            by_turn = [read(part).reshape(-1, rows, *shape[1:]) for part, rows in parts.items()]
            values = np.concatenate(by_turn, axis=1).reshape(-1, *shape[1:])
        else:
            values = read(*parts).T if is_transposed else read(*parts)
        if values.shape != shape:
            raise ValueError(f"{name} is {list(values.shape)}, and not {list(shape)}")
        values = values / BIAS_GAIN if name.endswith(".router.bias") else values
        return (values[order] if is_by_token(name) else values).ravel()

    def shard_of(stored: _Stored) -> tuple[str, int]:
        """Experts go a file's worth at a time."""
        size = math.prod(stored.shape)
        return stored.name, stored.start // size // math.ceil(tensors.FILE_BYTES / 4 / size)

    for (name, _), group in groupby(_stored(model), shard_of):
        first, *others = group
        values = np.concatenate([values_of(each) for each in (first, *others)]) if others else values_of(first)
        yield TensorShard(name, model.shapes[name], first.start, values)


class Weights:
    """A vocabulary's rows come in the other library's order. Any adapters are merged, unless that is turned off."""

    def __init__(self, folder: ModelFolder, merges: bool = True) -> None:
        self.task, self.model, self._shapes = folder.card.task, folder.card.model, folder.weights.index.shapes
        self._tensors, self._rows = (
            folder.merged if merges else folder.weights,
            np.argsort(hf_order(folder.tokenizer())),
        )
        self.description = describe(self.model, folder.card.vocab_size)
        self.names = {part: stored for stored in _stored(self.description) for part in stored.parts}

    def __getitem__(self, name: str) -> np.ndarray:
        stored = self.names[name]
        values = self._tensors.read(stored.name, stored.start, stored.start + math.prod(stored.shape)).reshape(
            stored.shape
        )
        if len(stored.parts) > 1:
            owners = np.repeat(list(stored.parts), list(stored.parts.values()))
            values = values[np.resize(owners == name, len(values))]
        if is_by_token(name):
            return values[self._rows]
        values = values * BIAS_GAIN if name.endswith(".router.bias") else values
        return values.T if stored.is_transposed else values

    def names_with(self, **settings: object) -> list[str]:
        """Those that the model would have with these settings."""
        model = describe(self.model.model_copy(update=settings), self.description.vocab_size)
        return [part for stored in _stored(model) for part in stored.parts]

    def bias(self, module: str) -> np.ndarray:
        """Zeros, if the model has none there."""
        if f"{module}.bias" in self.names:
            return self[f"{module}.bias"]
        return np.zeros(len(self[f"{module}.weight"]), np.float32)

    def spare(self) -> Iterator[tuple[str, np.ndarray]]:
        """What an import has stored beside the model's own parameters."""
        names = (name for name in self._shapes if name not in self.description.shapes and not is_factor(name))
        return ((name, self._whole(name)) for name in names)

    def factors(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By projection, LoRA's [rank, inputs] and [outputs, rank]."""
        found = {}
        for name in (name for name in self._shapes if is_factor(name) and name.endswith(".a")):
            a, b, projection = self._whole(name), self._whole(f"{name[:-1]}b"), projection_of(name)
            found[projection] = (a.T if self.names[f"{projection}.weight"].is_transposed else a), b
        return found

    def _whole(self, name: str) -> np.ndarray:
        return self._tensors.read(name).reshape(self._shapes[name])

    @property
    def input_scale(self) -> float:
        return self.model.d_model**0.5 if self.model.scale_embeddings else 1.0

    @property
    def query_scale(self) -> float:
        return self.model.key_size**-0.5 if self.model.scale_attention else 1.0

    @property
    def output_scale(self) -> float:
        return self.model.d_model**-0.5 if self.model.scale_output else 1.0

    def matrix(self, role: str) -> np.ndarray:
        return self[f"embeddings.{self.model.matrix_of(role)}.weight"]

    def positions(self, stack: str) -> np.ndarray:
        """[places, d_model] to add to the embeddings, or a relative bias as [buckets, heads]."""
        if self.model.positions.name == "sinusoidal":
            return Sinusoids(self.model.max_positions, self.model.d_model, self.model.sinusoids).table.numpy()
        return self[f"positions.{SIDES[stack]}.weight"]
