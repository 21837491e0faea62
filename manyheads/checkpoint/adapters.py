"""Stored weights with LoRA's adapters added to their matrices, by range."""

import math
from typing import Any

import numpy as np

from manyheads.checkpoint.tensors import TensorReader
from manyheads.config.schema import LoraConfig, ModelConfig


class Merged:
    def __init__(self, stored: TensorReader, model: ModelConfig, lora: LoraConfig) -> None:
        from manyheads.model.description import describe  # it brings in torch

        self._stored, self._scale, self._shapes = stored, np.float32(lora.scale), stored.index.shapes
        modules: Any = describe(model.model_copy(update={"lora": lora}), 1).outline.named_modules()
        self._adapters = {
            f"{name}.weight": (f"{name}.lora", each.lora.parts, each.lora.adapted, each.is_transposed)
            for name, each in modules
            if getattr(each, "lora", None)
        }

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
