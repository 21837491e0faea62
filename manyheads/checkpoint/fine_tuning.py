"""A config that starts from a trained model takes that model's shape."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.loading import load_config
from manyheads.config.parsing import validate
from manyheads.config.schema import Config

log = logging.getLogger(__name__)

_FREE = {"dropout", "attention_dropout", "init"}


def load_run_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    """With `train.init_from`, `model` is that model's but for dropout, and its prefix and decoding are the defaults."""
    config = load_config(name, overrides)
    if config.train.init_from is None:
        return config
    if (run := RunFolder(config.run_dir)).steps():  # the run no longer depends on where it started
        begun = run.read_config()
        if begun.train.init_from is None:
            return config
        model, decode, prefix, vocab_size = begun.model, begun.decode, begun.data.prefix, begun.data.vocab_size
    else:
        card = ModelFolder.find(config.train.init_from).card
        model, decode, prefix, vocab_size = card.model, card.decode, card.prefix, card.vocab_size

    given: dict[str, Any] = config.model_dump(exclude_unset=True)
    shape = given.get("model", {})
    free = _FREE if model.positions == "learned" else {*_FREE, "max_positions"}
    if unused := [f"model.{key}" for key, value in shape.items() if key not in free and value != getattr(model, key)]:
        log.warning("The model is that of train.init_from, so the config's %s are not used", ", ".join(unused))
    given["model"] = model.model_dump() | {key: value for key, value in shape.items() if key in free}
    given["decode"] = decode.model_dump() | given.get("decode", {})
    given["data"] = {"prefix": prefix} | given.get("data", {}) | {"vocab_size": vocab_size}
    return validate(Config, given, name)
