"""A model of transformers as files, from the hub or a folder. transformers itself is not needed."""

import json
import pickle
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from manyheads.errors import UserError

SMALL_FILES = ("*.json", "*.model", "*.spm", "*.tokenizer", "*.jinja", "vocab.txt", "merges.txt")
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}  # the better first


def read_json(path: Path, if_there: bool = False) -> dict[str, Any]:
    """Return the JSON object in a file, and refuse anything else. With `if_there`, a missing file gives `{}`."""
    try:
        content = {} if if_there and not path.exists() else json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        pass
    raise UserError(f"{path} is not a JSON object")


def fetch(name: str, files: Sequence[str]) -> Path:
    """Return the folder `name` if there is one, or else download the hub's files that match and return their folder."""
    from huggingface_hub import snapshot_download

    try:
        is_here = Path(name).is_dir()
        return Path(name if is_here else snapshot_download(name, allow_patterns=list(files), ignore_patterns="*/*"))
    except Exception as error:  # the hub's client has many kinds, and its HTTP library more
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(f"{name} is not a folder here, and cannot be fetched from the hub: {reason}") from None


def _weight_files(name: str) -> list[Path]:
    """Return the paths of a model's weights, whole or in shards, fetching them if need be."""
    for whole, pattern in _WEIGHTS.items():
        index = f"{whole}.index.json"
        folder = fetch(name, [pattern, index])
        if (folder / whole).exists():
            return [folder / whole]
        if shards := read_json(folder / index, if_there=True).get("weight_map"):
            return [folder / Path(shard).name for shard in sorted(set(shards.values()))]
    raise UserError(f"{name} has no weights: neither {' nor '.join(_WEIGHTS)}, nor an index of their shards")


class Tensors:
    """The tensors of a model of transformers, by name, each read from its file as fp32 when it is asked for.

    They are named as a model with a head has them.
    """

    def __init__(self, name: str, prefix: str, aliases: dict[str, tuple[str, ...]]) -> None:
        """Find the tensors of the model `name`.

        A model that was saved without its head lacks `prefix`. `aliases` are other names of a tied tensor.
        """
        self._origin = name
        self._aliases = aliases
        self._read = set[str]()
        files = {key: path for path in _weight_files(name) for key in keys_in(path)}
        added = "" if any(_modern(key).startswith(prefix) for key in files) else prefix
        self._places = {added + _modern(key): (path, key) for key, path in files.items()}

    def __contains__(self, name: str) -> bool:
        return any(alias in self._places for alias in (name, *self._aliases.get(name, ())))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise UserError(f"{self._origin} has no tensor {name}, which its config.json calls for")
        names = (name, *self._aliases.get(name, ()))
        self._read.update(names)
        path, key = next(self._places[alias] for alias in names if alias in self._places)
        return tensor_in(path, key)

    def unlike(self, name: str) -> list[str]:
        """Return those aliases of a tensor that are stored with other values than it has."""
        others = [alias for alias in self._aliases.get(name, ()) if alias in self._places]
        return [alias for alias in others if not np.array_equal(self[alias], self[name])]

    @property
    def unread(self) -> list[str]:
        """The names of the tensors that have not been asked for yet."""
        return sorted(self._places.keys() - self._read)


def tensor_in(path: Path, key: str) -> np.ndarray:
    """Return one tensor of a safetensors or pickled file, as fp32."""
    if path.suffix == ".bin":
        return _unpickled(path)[key].float().numpy()
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).float().numpy()


def _modern(key: str) -> str:
    """Return a tensor's name with a LayerNorm's old `gamma` and `beta` changed to `weight` and `bias`.

    The language model within one that also sees pictures is named as if it stood alone.
    """
    key = key.removeprefix("language_model.").replace("model.language_model.", "model.")
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def keys_in(path: Path) -> list[str]:
    """Return the names of the tensors in a file. Refuse one that is missing or damaged."""
    if not path.exists():
        raise UserError(f"there is no {path}, which the index of the shards names")
    try:
        if path.suffix == ".bin":
            return list(_unpickled(path))
        with safe_open(path, "pt") as file:
            return file.keys()
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors: {str(error).partition(chr(10))[0]:.200}"
        ) from None


@lru_cache(maxsize=1)
def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors of a pickled file. torch's loader of weights alone runs no code from the file."""
    return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
