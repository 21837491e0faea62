"""LoRA's stored adapters: added to their matrices by range, or averaged."""

import math
from typing import Any, NamedTuple

import numpy as np

from manyheads.checkpoint.tensors import TensorReader
from manyheads.config.model import LoraConfig
from manyheads.config.resolved import ModelSpec


class _Adapter(NamedTuple):
    path: str
    parts: dict[str, int]
    adapted: list[str]
    is_transposed: bool


def _adapters_of(model: ModelSpec, lora: LoraConfig) -> dict[str, _Adapter]:
    """Return them by the name of their matrix."""
    from manyheads.model.description import describe  # it brings in torch

    modules: Any = describe(model.model_copy(update={"lora": lora}), 1).outline.named_modules()
    return {
        f"{name}.weight": _Adapter(f"{name}.lora", each.lora.parts, each.lora.adapted, each.is_transposed)
        for name, each in modules
        if getattr(each, "lora", None)
    }


class SideBySide:
    """The mean of several checkpoints' changes, as adapters whose rank is the sum of theirs.

    The product of the mean factors would be another matrix.
    """

    def __init__(self, sources: list[TensorReader], model: ModelSpec, lora: LoraConfig) -> None:
        self._sources = sources
        rank = len(sources) * lora.rank
        self.lora = lora.model_copy(update={"rank": rank, "alpha": lora.scale * rank}) if sources[1:] else lora
        self._rank_axes = {}
        for adapter in _adapters_of(model, lora).values():
            for part in adapter.adapted:
                self._rank_axes[f"{adapter.path}.{part}.a"] = 1 if adapter.is_transposed else 0
                self._rank_axes[f"{adapter.path}.{part}.b"] = 1
        self._own_shapes = sources[0].index.shapes
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, axis in self._rank_axes.items():
            rows, columns = self._own_shapes[name]
            self.shapes[name] = (rows, rank) if axis else (rank, columns)

    def factor(self, name: str) -> np.ndarray:
        parts = [source.read(name).reshape(self._own_shapes[name]) for source in self._sources]
        joined = np.concatenate(parts, self._rank_axes[name])
        return joined / np.float32(len(parts)) if name.endswith(".b") else joined


class Merged:
    def __init__(self, stored: TensorReader, model: ModelSpec, lora: LoraConfig) -> None:
        self._stored = stored
        self._scale = np.float32(lora.scale)
        self._shapes = stored.index.shapes
        self._adapters = _adapters_of(model, lora)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        values = self._stored.read(name, start, stop)
        if name not in self._adapters:
            return values
        width = self._shapes[name][1]
        rows = np.arange(start // width, math.ceil((start + len(values)) / width))
        return values + self._scale * self._change(name, rows).ravel()[start % width :][: len(values)]

    def _change(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Of these rows of the stored matrix. einsum rounds a row alike in any range, and starts no threads."""
        path, parts, adapted, is_transposed = self._adapters[name]
        change = np.zeros((len(rows), self._shapes[name][1]), np.float32)
        owners = np.resize(np.repeat(list(parts), list(parts.values())), self._shapes[name][0])
        for part in adapted:
            a, b = (self._stored.read(key).reshape(self._shapes[key]) for key in (f"{path}.{part}.{f}" for f in "ab"))
            by_row, by_column = (a, np.ascontiguousarray(b.T)) if is_transposed else (b, a)
            own, numbers = owners[rows] == part, np.cumsum(owners == part)[rows] - 1
            change[own] = np.einsum("ir,rj->ij", by_row[numbers[own]], by_column)
        return change
