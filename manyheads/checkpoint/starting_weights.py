"""A run's first weights: initial values, or what it takes from the model that it starts from."""

import math
from functools import cached_property, partial

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.base import TOKENIZER_FILE, UNK
from manyheads.model.description import describe
from manyheads.model.experts import initial_gate
from manyheads.optim.width import initial_scale
from manyheads.parallel.lora import is_factor
from manyheads.parallel.names import HEAD
from manyheads.parallel.parameters import Read, initial_values

_NOISE = 0.1  # of a new row's initial values: two tags that were spelt alike must still differ


def taken_over(start: ModelFolder, shapes: dict[str, tuple[int, ...]], has_its_labels: bool) -> set[str]:
    """Those of a run's parameters that the model has. A vocabulary may have grown by some tags, and a
    feed-forward into experts. Its own adapters are merged, and new ones begin afresh."""

    def fits(name: str, stored: tuple[int, ...]) -> bool:
        if is_factor(name):
            return False
        if name.startswith(HEAD):
            return has_its_labels and shapes[name] == stored
        if name.startswith("embeddings."):
            return shapes[name][1:] == stored[1:]
        return shapes[name] == stored or (".feed_forward." in name and shapes[name][1:] == stored)

    return {name for name, stored in start.weights.index.tensors.items() if name in shapes and fits(name, stored.shape)}


class StartingWeights:
    def __init__(self, config: Config, manifest: Manifest) -> None:
        self._config, self._model = config, config.with_labels(len(manifest.labels)).model
        self._description, self._taken = describe(self._model, manifest.vocab_size), set[str]()
        if config.train.init_from:
            self._start = ModelFolder.find(config.train.init_from)
            self._taken = taken_over(self._start, self._description.shapes, self._start.card.labels == manifest.labels)
        self.new = sorted(self._description.shapes.keys() - self._taken)

    def of(self, name: str) -> Read:
        return partial(self._given if name in self._taken else self._initial, name)

    def _initial(self, name: str, start: int, stop: int) -> np.ndarray:
        values = initial_values(self._config.seed, name, self._description.placements[name], start, stop)
        return values * np.float32(initial_scale(self._config, name))

    def _given(self, name: str, start: int, stop: int) -> np.ndarray:
        """The row of a new tag begins as the mean of the rows of the pieces that used to spell it."""
        weights, shape = self._start.merged, self._start.weights.index.tensors[name].shape
        if self._becomes_experts(name):
            return self._for_each_expert(name, math.prod(shape), start, stop)
        if stop <= (size := math.prod(shape)):
            return weights.read(name, start, stop)
        width, first_new = math.prod(shape[1:]), max(start, size)
        rows = [[weights.read(name, id_ * width, (id_ + 1) * width) for id_ in ids] for ids in self._old_spellings]
        new = np.concatenate([np.mean(pieces, axis=0) for pieces in rows])[first_new - size : stop - size]
        noise = _NOISE * self._initial(name, first_new, stop)
        return np.concatenate([weights.read(name, min(start, size), size), new + noise])

    def _becomes_experts(self, name: str) -> bool:
        is_dense = ".feed_forward." in name and ".norms." not in name and not self._start.card.model.experts
        return is_dense and self._model.has_experts(int(name.split(".")[1]))

    def _for_each_expert(self, name: str, size: int, start: int, stop: int) -> np.ndarray:
        """A lone expert is weighted by its probability, which starts small. So it grows to match."""
        firsts = range(start - start % size, stop, size)
        copies = [self._start.merged.read(name, max(start - first, 0), min(stop - first, size)) for first in firsts]
        grows = self._model.experts_per_token == 1 and ".down." in name
        return np.concatenate(copies) / (initial_gate(self._model.experts) if grows else 1)

    @cached_property
    def _old_spellings(self) -> list[list[int]]:
        card, config = self._start.card, self._config
        tokenizer = config.data.vocab_type.build(config.data_dir / TOKENIZER_FILE, False)
        tags = [tokenizer.decode([id_]) for id_ in range(card.vocab_size, len(tokenizer))]
        return [ids or [UNK] for ids in card.tokenizer.build(self._start.tokenizer_file, False).encode(tags)]
