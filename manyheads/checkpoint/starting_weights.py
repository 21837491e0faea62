"""A run's first weights: initial values, or what it takes from the model that it starts from."""

import math
import unicodedata
from collections.abc import Iterable
from functools import cached_property, partial

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.base import TOKENIZER_FILE, UNK
from manyheads.model.description import describe
from manyheads.model.feed_forward.experts import initial_gate
from manyheads.optim.width import initial_scale
from manyheads.parallel.lora import is_factor
from manyheads.parallel.names import HEAD
from manyheads.parallel.parameters import Read, initial_values

_NOISE = 0.1  # of a new row's initial values: two tags that were spelt alike must still differ
_LEANING = 0.5
_USUAL_ROWS = 4096  # whose mean stands for that of a whole vocabulary


def taken_over(start: ModelFolder, shapes: dict[str, tuple[int, ...]], has_its_labels: bool) -> set[str]:
    """Return the names of those of a run's parameters that it can take from the model `start`.

    A vocabulary may have grown by some pieces, and a feed-forward into experts. The model's own adapters are merged,
    and new ones begin afresh.
    """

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
    """A run's weights before step 1, read by range. `new` names those that `train.init_from` does not give."""

    def __init__(self, config: Config, manifest: Manifest) -> None:
        self._config = config
        self._model = config.resolved_model(len(manifest.labels))
        self._description = describe(self._model, manifest.vocab_size)
        self._taken: set[str] = set()
        if config.train.init_from:
            self._start = ModelFolder.find(config.train.init_from)
            self._taken = taken_over(self._start, self._description.shapes, self._start.card.labels == manifest.labels)
        self.new = sorted(self._description.shapes.keys() - self._taken)

    def of(self, name: str) -> Read:
        """Return a function that gives any range of this parameter's flattened starting values."""
        return partial(self._given if name in self._taken else self._initial, name)

    def _initial(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return a range of a parameter's fresh initial values."""
        values = initial_values(self._config.seed, name, self._description.placements[name], start, stop)
        return values * np.float32(initial_scale(self._config.optimizer, self._config.model, name))

    def _given(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return a range of a parameter from the starting model, grown by new rows or into experts if need be."""
        weights = self._start.merged
        shape = self._start.weights.index.tensors[name].shape
        size = math.prod(shape)
        if self._becomes_experts(name):
            return self._for_each_expert(name, size, start, stop)
        if stop <= size:
            return weights.read(name, start, stop)
        first_new = max(start, size)
        new = self._new_rows(name, math.prod(shape[1:]))[first_new - size : stop - size]
        noise = _NOISE * self._initial(name, first_new, stop)
        return np.concatenate([weights.read(name, min(start, size), size), new + noise])

    def _new_rows(self, name: str, width: int) -> np.ndarray:
        """Return the flattened rows for the pieces that the vocabulary has gained.

        A new tag begins as the mean of the pieces that spelt it.

        A new character begins as the unknown token, which the model wrote in its place. It leans towards the characters
        that it is akin to, so that it differs from the other new ones even if it is frozen.
        """

        def mean_of(ids: Iterable[int]) -> np.ndarray:
            return np.mean([self._start.merged.read(name, id_ * width, (id_ + 1) * width) for id_ in ids], axis=0)

        usual = self._start.merged.read(name, 0, min(_USUAL_ROWS, self._start.card.vocab_size) * width)
        usual = usual.reshape(-1, width).mean(axis=0)
        rows = []
        for ids, akin in self._old_spellings:
            leaning = _LEANING * (mean_of(akin) - usual) if akin else 0
            rows.append(mean_of(ids) + leaning)
        return np.concatenate(rows)

    def _becomes_experts(self, name: str) -> bool:
        """Return whether this parameter is of a dense feed-forward that the run turns into experts."""
        is_dense = ".feed_forward." in name and ".norms." not in name and not self._start.card.model.experts
        return is_dense and any(name.startswith(f"{layer.name}.") for layer in self._model.layers if layer.has_experts)

    def _for_each_expert(self, name: str, size: int, start: int, stop: int) -> np.ndarray:
        """Return a range of a dense parameter of `size` elements, repeated once for each expert.

        A lone expert is weighted by its probability, which starts small. So it grows to match.
        """
        firsts = range(start - start % size, stop, size)
        copies = [self._start.merged.read(name, max(start - first, 0), min(stop - first, size)) for first in firsts]
        grows = self._model.experts_per_token == 1 and ".down." in name
        return np.concatenate(copies) / (initial_gate(self._model.experts) if grows else 1)

    @cached_property
    def _old_spellings(self) -> list[tuple[list[int], list[int]]]:
        """For each new piece, the ids that spelt it, and those of a character's other case and its bare letter."""
        card = self._start.card
        config = self._config
        new = config.data.vocab_type.build(config.data_dir / TOKENIZER_FILE, False)
        old = self._start.tokenizer()
        ids_of = {piece: id_ for id_, piece in enumerate(old.ordinary_pieces())}
        spellings = []
        for id_ in range(card.vocab_size, len(new)):
            text = new.decode([id_])
            if len(text) == 1 and old.unknown_words([text]):
                kin = (text.swapcase(), unicodedata.normalize("NFD", text)[0])
                spellings.append(([UNK], [ids_of[piece] for piece in kin if piece in ids_of]))
            else:
                spellings.append((old.encode([text])[0] or [UNK], []))
        return spellings
