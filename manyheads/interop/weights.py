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
    """Yield how each parameter is stored, with the names of its parts. That of experts gives one for each expert."""
    for name, parameter in model.outline.named_parameters():
        path, _, kind = name.rpartition(".")
        owner, dot, module_name = path.rpartition(".")
        module = model.outline.get_submodule(path)
        placement = placement_of(parameter)
        parts = getattr(module, "parts", None) or {module_name: 1}
        is_transposed = kind == "weight" and getattr(module, "is_transposed", False)
        shape = placement.shape[1:] if placement.is_expert else placement.shape
        for expert in range(placement.shape[0] if placement.is_expert else 1):
            prefix = f"{owner}.experts.{expert}." if placement.is_expert else owner + dot
            names = {f"{prefix}{part}.{kind}": rows for part, rows in parts.items()}
            yield _Stored(name, expert * math.prod(shape), shape, names, is_transposed)


def hf_order(tokenizer: Tokenizer) -> list[int]:
    """Return the other library's id for each of the tokenizer's ids."""
    return tokenizer.bundle.order if isinstance(tokenizer, HuggingFace) else list(range(len(tokenizer)))


def is_by_token(name: str) -> bool:
    """Return whether the tensor of this name has a row for each token of the vocabulary."""
    return name.startswith("embeddings.") and not name.startswith(HEAD)


def fused(model: Description, read: Callable[[str], np.ndarray], order: Sequence[int]) -> Iterator[TensorShard]:
    """Yield a model's tensors as they are stored here, joined from the parts that `read` returns by name.

    `order` is from `hf_order`. A tensor of another shape than the model's raises a ValueError.
    """

    def values_of(stored: _Stored) -> np.ndarray:
        name, _, shape, parts, is_transposed = stored
        if len(parts) > 1:
            interleaved = [read(part).reshape(-1, rows, *shape[1:]) for part, rows in parts.items()]
            values = np.concatenate(interleaved, axis=1).reshape(-1, *shape[1:])
        else:
            values = read(*parts).T if is_transposed else read(*parts)
        if values.shape != shape:
            raise ValueError(f"{name} is {list(values.shape)}, and not {list(shape)}")
        values = values / BIAS_GAIN if name.endswith(".router.bias") else values
        return (values[order] if is_by_token(name) else values).ravel()

    def shard_of(stored: _Stored) -> tuple[str, int]:
        """Return a key that groups parameters into shards. Experts go a file's worth at a time."""
        size = math.prod(stored.shape)
        return stored.name, stored.start // size // math.ceil(tensors.FILE_BYTES / 4 / size)

    for (name, _), group in groupby(_stored(model), shard_of):
        first, *others = group
        values = np.concatenate([values_of(stored) for stored in (first, *others)]) if others else values_of(first)
        yield TensorShard(name, model.shapes[name], first.start, values)


class Weights:
    """A stored model's tensors as other libraries hold them, each read by its name when it is asked for.

    A vocabulary's rows come in the other library's order. Any adapters are merged, unless that is turned off.
    """

    def __init__(self, folder: ModelFolder, merges: bool = True) -> None:
        self.task = folder.card.task
        self.model = folder.card.model
        self._shapes = folder.weights.index.shapes
        self._tensors = folder.merged if merges else folder.weights
        self._rows = np.argsort(hf_order(folder.tokenizer()))
        self.description = describe(self.model, folder.card.vocab_size)
        self.names = {part: stored for stored in _stored(self.description) for part in stored.parts}

    def __getitem__(self, name: str) -> np.ndarray:
        stored = self.names[name]
        stop = stored.start + math.prod(stored.shape)
        values = self._tensors.read(stored.name, stored.start, stop).reshape(stored.shape)
        if len(stored.parts) > 1:
            owners = np.repeat(list(stored.parts), list(stored.parts.values()))
            values = values[np.resize(owners == name, len(values))]
        if is_by_token(name):
            return values[self._rows]
        values = values * BIAS_GAIN if name.endswith(".router.bias") else values
        return values.T if stored.is_transposed else values

    def names_with(self, **settings: object) -> list[str]:
        """Return the names of the tensors that the model would have with these settings changed."""
        model = describe(self.model.model_copy(update=settings), self.description.vocab_size)
        return [part for stored in _stored(model) for part in stored.parts]

    def bias(self, module: str) -> np.ndarray:
        """Return a module's bias, or zeros if the model has none there."""
        if f"{module}.bias" in self.names:
            return self[f"{module}.bias"]
        return np.zeros(len(self[f"{module}.weight"]), np.float32)

    def spare(self) -> Iterator[tuple[str, np.ndarray]]:
        """Return the names and values of the tensors that an import has stored beside the model's own parameters."""
        names = (name for name in self._shapes if name not in self.description.shapes and not is_factor(name))
        return ((name, self._whole(name)) for name in names)

    def factors(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return LoRA's two factors for each projection that has them, as [rank, inputs] and [outputs, rank]."""
        by_projection = {}
        for name in self._shapes:
            if is_factor(name) and name.endswith(".a"):
                a = self._whole(name)
                b = self._whole(f"{name[:-1]}b")
                projection = projection_of(name)
                is_transposed = self.names[f"{projection}.weight"].is_transposed
                by_projection[projection] = (a.T if is_transposed else a, b)
        return by_projection

    def _whole(self, name: str) -> np.ndarray:
        """Return a tensor just as it is stored, in its shape."""
        return self._tensors.read(name).reshape(self._shapes[name])

    @property
    def input_scale(self) -> float:
        """The factor that the model multiplies its token embeddings by."""
        return self.model.d_model**0.5 if self.model.scale_embeddings else 1.0

    @property
    def query_scale(self) -> float:
        """The factor that the model multiplies its attention scores by."""
        return self.model.score_scale

    @property
    def output_scale(self) -> float:
        """The factor that the model multiplies its last states by, before the output matrix."""
        return self.model.d_model**-0.5 if self.model.scale_output else 1.0

    def matrix(self, role: str) -> np.ndarray:
        """Return the embedding matrix that serves as `source`, `target` or `output`."""
        return self[f"embeddings.{self.model.matrix_of(role)}.weight"]

    def positions(self, stack: str) -> np.ndarray:
        """Return a stack's table of positions: [places, d_model] to add, or a relative bias as [buckets, heads]."""
        if self.model.positions.name == "sinusoidal":
            return Sinusoids(self.model.max_positions, self.model.d_model, self.model.sinusoids).table.numpy()
        return self[f"positions.{SIDES[stack]}.weight"]
