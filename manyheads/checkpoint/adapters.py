"""LoRA's stored adapters: added to their matrices by range, or averaged."""

import math
from typing import Any, NamedTuple

import numpy as np

from manyheads.checkpoint.tensors import TensorReader
from manyheads.config.model import LoraConfig
from manyheads.config.resolved import ModelSpec


class _Adapter(NamedTuple):
    """The LoRA adapter of one matrix: the name that its factors are under, and the parts that it adapts."""

    path: str
    parts: dict[str, int]
    adapted: list[str]
    is_transposed: bool


def _adapters_of(model: ModelSpec, lora: LoraConfig) -> dict[str, _Adapter]:
    """Return the model's adapters, each by the name of its matrix."""
    from manyheads.model.description import describe  # it brings in torch

    modules: Any = describe(model.model_copy(update={"lora": lora}), 1).outline.named_modules()
    return {
        f"{name}.weight": _Adapter(f"{name}.lora", module.lora.parts, module.lora.adapted, module.is_transposed)
        for name, module in modules
        if getattr(module, "lora", None)
    }


class SideBySide:
    """The mean of several checkpoints' changes, as adapters whose rank is the sum of theirs.

    The product of the mean factors would be another matrix.
    """

    def __init__(self, sources: list[TensorReader], model: ModelSpec, lora: LoraConfig) -> None:
        self._sources = sources
        rank = len(sources) * lora.rank
        self.lora = lora
        if len(sources) > 1:
            self.lora = lora.model_copy(update={"rank": rank, "alpha": lora.scale * rank})
        self._rank_axes = {}
        for adapter in _adapters_of(model, lora).values():
            for part in adapter.adapted:
                self._rank_axes[f"{adapter.path}.{part}.a"] = 1 if adapter.is_transposed else 0
                self._rank_axes[f"{adapter.path}.{part}.b"] = 1
        self._source_shapes = sources[0].index.shapes
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, axis in self._rank_axes.items():
            rows, columns = self._source_shapes[name]
            self.shapes[name] = (rows, rank) if axis else (rank, columns)

    def factor(self, name: str) -> np.ndarray:
        """Return the sources' factors of this name, joined along the rank. A `b` is divided by their count."""
        parts = [source.read(name).reshape(self._source_shapes[name]) for source in self._sources]
        joined = np.concatenate(parts, self._rank_axes[name])
        return joined / np.float32(len(parts)) if name.endswith(".b") else joined


class Merged:
    """A reader of stored weights that adds each adapter's change to its matrix."""

    def __init__(self, stored: TensorReader, model: ModelSpec, lora: LoraConfig) -> None:
        self._stored = stored
        self._scale = np.float32(lora.scale)
        self._shapes = stored.index.shapes
        self._adapters = _adapters_of(model, lora)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a range of a tensor's flattened elements, with its adapter's change added if it has one."""
        values = self._stored.read(name, start, stop)
        if name not in self._adapters:
            return values
        width = self._shapes[name][1]
        rows = np.arange(start // width, math.ceil((start + len(values)) / width))
        return values + self._scale * self._change(name, rows).ravel()[start % width :][: len(values)]

    def _change(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the adapter's unscaled change to these rows of the stored matrix.

        einsum rounds a row alike in any range, and starts no threads.
        """
        path, parts, adapted, is_transposed = self._adapters[name]
        change = np.zeros((len(rows), self._shapes[name][1]), np.float32)
        part_of_row = np.resize(np.repeat(list(parts), list(parts.values())), self._shapes[name][0])
        for part in adapted:
            a = self._factor(f"{path}.{part}.a")
            b = self._factor(f"{path}.{part}.b")
            by_row = a if is_transposed else b
            by_column = np.ascontiguousarray(b.T) if is_transposed else a
            is_in_part = part_of_row[rows] == part
            rows_in_part = np.cumsum(part_of_row == part)[rows] - 1
            change[is_in_part] = np.einsum("ir,rj->ij", by_row[rows_in_part[is_in_part]], by_column)
        return change

    def _factor(self, name: str) -> np.ndarray:
        return self._stored.read(name).reshape(self._shapes[name])
