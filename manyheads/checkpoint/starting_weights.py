"""What a fine-tuned run takes from the model that it starts from."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.base import UNK, Tokenizer
from manyheads.model.experts import initial_gate
from manyheads.parallel.names import HEAD

Read = Callable[[int, int], np.ndarray]  # a range of a tensor's flattened elements

_NOISE = 0.1  # of a new row's initial values: two tags that were spelt alike must still differ


def taken_over(start: ModelFolder, shapes: dict[str, tuple[int, ...]], has_its_labels: bool) -> set[str]:
    """Those of a run's parameters that the model has. A vocabulary may have grown by some tags, and a
    feed-forward into experts."""

    def fits(name: str, stored: tuple[int, ...]) -> bool:
        if name.startswith(HEAD):
            return has_its_labels and shapes[name] == stored
        if name.startswith("embeddings."):
            return shapes[name][1:] == stored[1:]
        return shapes[name] == stored or (".feed_forward." in name and shapes[name][1:] == stored)

    return {name for name, stored in start.weights.index.tensors.items() if name in shapes and fits(name, stored.shape)}


class StartingWeights:
    def __init__(self, start: ModelFolder, tokenizer: Tokenizer, model: ModelConfig) -> None:
        self._start, self._tokenizer, self._model = start, tokenizer, model

    def read(self, name: str, initial: Read, start: int, stop: int) -> np.ndarray:
        """The row of a new tag begins as the mean of the rows of the pieces that used to spell it."""
        weights = self._start.weights
        shape = weights.index.tensors[name].shape
        if self._becomes_experts(name):
            return self._for_each_expert(name, math.prod(shape), start, stop)
        if stop <= (size := math.prod(shape)):
            return weights.read(name, start, stop)
        width, first_new = shape[1], max(start, size)
        rows = [[weights.read(name, id_ * width, (id_ + 1) * width) for id_ in ids] for ids in self._old_spellings]
        new = np.concatenate([np.mean(pieces, axis=0) for pieces in rows])[first_new - size : stop - size]
        return np.concatenate([weights.read(name, min(start, size), size), new + _NOISE * initial(first_new, stop)])

    def _becomes_experts(self, name: str) -> bool:
        is_dense = ".feed_forward." in name and ".norms." not in name and not self._start.card.model.experts
        return is_dense and self._model.has_experts(int(name.split(".")[1]))

    def _for_each_expert(self, name: str, size: int, start: int, stop: int) -> np.ndarray:
        """A lone expert is weighted by its probability, which starts small. So it grows to match."""
        firsts = range(start - start % size, stop, size)
        copies = [self._start.weights.read(name, max(start - first, 0), min(stop - first, size)) for first in firsts]
        grows = self._model.experts_per_token == 1 and ".down." in name
        return np.concatenate(copies) / (initial_gate(self._model.experts) if grows else 1)

    @cached_property
    def _old_spellings(self) -> list[list[int]]:
        card = self._start.card
        tags = [self._tokenizer.decode([id_]) for id_ in range(card.vocab_size, len(self._tokenizer))]
        return [ids or [UNK] for ids in card.tokenizer.build(self._start.tokenizer_file, False).encode(tags)]
