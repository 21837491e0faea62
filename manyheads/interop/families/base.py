"""The interface of a model family: how its config and its tensors' names correspond to ours."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from manyheads.config.schema import ModelConfig
from manyheads.config.seams import FAMILIES
from manyheads.interop.weights import Weights

PAPERS_LAYERS: dict[str, list] = {
    "attention": ["multi_head"],
    "feed_forward": ["dense"],
    "experts": [0],
    "kv_heads": [None],
    "window": [None],
    "qk_norm": [False],
}


class Family:
    model_types: ClassVar[tuple[str, ...]] = ()  # that it can import, as their config.json names them

    def their_name(self, model: ModelConfig, name: str) -> str:
        """Of a tensor that `Weights` names. It serves both directions."""
        raise NotImplementedError

    # Export

    def requirements(self, model: ModelConfig) -> dict[str, list]:
        """For each key of `model` that it limits, the values that it can express."""
        raise NotImplementedError

    def their_config(self, model: ModelConfig) -> dict[str, Any]:
        raise NotImplementedError

    def their_tensors(self, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
        return ((self.their_name(weights.model, name), weights[name]) for name in weights.names)

    # Import

    def check(self, theirs: dict[str, Any], origin: str) -> None:
        """Refuse a config that cannot be imported, before its weights are fetched."""

    def our_config(self, theirs: dict[str, Any], tensors: Any) -> dict[str, Any]:
        """The keys of `model`. `tensors` gives theirs by name."""
        raise NotImplementedError

    def our_tokenizer(self, source: Path, theirs: dict[str, Any], tensors: Any, output: Path) -> list[Any]:
        """Write it to `output`, and return each of its ids' row in their embedding."""
        raise NotImplementedError


def families(name: str | None) -> list[Family]:
    """The one that `--family` names, or else all that are built in."""
    return [FAMILIES.load(each)() for each in ([name] if name else FAMILIES.built_in)]
