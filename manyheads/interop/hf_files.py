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

SMALL_FILES = ("*.json", "*.model", "*.spm", "*.tokenizer", "vocab.txt", "merges.txt")
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}  # the better first


def read_json(path: Path, if_there: bool = False) -> dict[str, Any]:
    try:
        if isinstance(content := {} if if_there and not path.exists() else json.loads(path.read_bytes()), dict):
            return content
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        pass
    raise UserError(f"{path} is not a JSON object")


def fetch(name: str, files: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        is_here = Path(name).is_dir()
        return Path(name if is_here else snapshot_download(name, allow_patterns=list(files), ignore_patterns="*/*"))
    except Exception as error:  # the hub's client has many kinds, and its HTTP library more
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(f"{name} is not a folder here, and cannot be fetched from the hub: {reason}") from None


def _weight_files(name: str) -> list[Path]:
    for whole, pattern in _WEIGHTS.items():
        folder = fetch(name, [pattern, index := f"{whole}.index.json"])
        if (folder / whole).exists():
            return [folder / whole]
        if shards := read_json(folder / index, if_there=True).get("weight_map"):
            return [folder / Path(shard).name for shard in sorted(set(shards.values()))]
    raise UserError(f"{name} has no weights: neither {' nor '.join(_WEIGHTS)}, nor an index of their shards")


class Tensors:
    """Those of one file or several, as fp32, a tensor at a time. They are named as a model with a head has them."""

    def __init__(self, name: str, prefix: str, aliases: dict[str, tuple[str, ...]]) -> None:
        """A model that was saved without its head lacks `prefix`. `aliases` are other names of a tied tensor."""
        self._origin, self._aliases, self._read = name, aliases, set[str]()
        files = {key: path for path in _weight_files(name) for key in keys_in(path)}
        added = "" if any(key.startswith(prefix) for key in files) else prefix
        self._places = {added + _modern(key): (path, key) for key, path in files.items()}

    def __contains__(self, name: str) -> bool:
        return any(each in self._places for each in (name, *self._aliases.get(name, ())))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise UserError(f"{self._origin} has no tensor {name}, which its config.json calls for")
        self._read.update(names := (name, *self._aliases.get(name, ())))
        return tensor_in(*next(self._places[each] for each in names if each in self._places))

    def unlike(self, name: str) -> list[str]:
        """Those of its aliases that have other values."""
        others = [alias for alias in self._aliases.get(name, ()) if alias in self._places]
        return [alias for alias in others if not np.array_equal(self[alias], self[name])]

    @property
    def unread(self) -> list[str]:
        return sorted(self._places.keys() - self._read)


def tensor_in(path: Path, key: str) -> np.ndarray:
    if path.suffix == ".bin":
        return _unpickled(path)[key].float().numpy()
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).float().numpy()


def _modern(key: str) -> str:
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def keys_in(path: Path) -> list[str]:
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
    """torch's loader of weights alone runs no code from the file."""
    return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
