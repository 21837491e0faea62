"""A LoRA adapter of PEFT, which an import adds to its base's matrices."""

import math
import re
from pathlib import Path

import numpy as np

from manyheads.errors import UserError
from manyheads.interop.hf_files import Tensors, fetch, keys_in, read_json, tensor_in

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_PLAIN = {"peft_type": "LORA", "use_dora": False, "lora_bias": False, "layer_replication": None}
_ADVICE = "Merge it with PEFT's merge_and_unload, save that model, and import it"


class PeftAdapter:
    """A plain LoRA adapter, from a folder or the hub. It notes which of its tensors have been used."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = fetch(name, [_CONFIG, *_WEIGHTS])
        self._config = read_json(folder / _CONFIG)
        for key, plain in _PLAIN.items():
            if (self._config.get(key) or plain) != plain:
                raise UserError(f"{name} is an adapter with {key}={self._config[key]}, and not plain LoRA. {_ADVICE}")
        paths = [folder / file for file in _WEIGHTS if (folder / file).exists()]
        if not paths:
            raise UserError(f"{name} has an {_CONFIG}, but no {_WEIGHTS[0]}")
        self._path = paths[0]
        self._keys = {key.removeprefix(_PREFIX): key for key in keys_in(self._path)}
        self._unused = set(self._keys)

    @classmethod
    def within(cls, name: str) -> "PeftAdapter | None":
        """Return the adapter of a folder or of a model on the hub, if it has one."""
        return cls(name) if (fetch(name, [_CONFIG]) / _CONFIG).exists() else None

    def base(self) -> str:
        """Return the model that it changes: the one beside it, or else the one that it names."""
        if (fetch(self.name, ["config.json"]) / "config.json").exists():
            return self.name
        if not (named := self._config.get("base_model_name_or_path")):
            raise UserError(f"{self.name} is an adapter that names no base model: give that as --base")
        beside = Path(self.name).parent / named
        return str(beside) if beside.is_dir() and not Path(named).is_dir() else named

    def applied(self, names: tuple[str, ...], values: np.ndarray) -> np.ndarray:
        """Return a tensor of the base with its change. `names` are all that the adapter may know it by."""
        for name in names:
            if name in self._keys:  # PEFT has trained it in full
                values = self._tensor(name)
            module, _, kind = name.rpartition(".")
            if kind == "weight" and f"{module}.lora_A.weight" in self._keys:
                a = self._tensor(f"{module}.lora_A.weight")
                b = self._tensor(f"{module}.lora_B.weight")
                change = self._scale(module, len(a)) * (b @ a)
                change = change.T if self._config.get("fan_in_fan_out") else change
                if change.shape != values.shape:
                    raise UserError(f"{self.name} was made for another model: its {module} has other sizes")
                return values + change
        return values

    def check_all_is_used(self) -> None:
        """Refuse an adapter with a tensor that was never applied to its base."""
        if self._unused:
            raise UserError(f"{self.name} has {min(self._unused)}, for which its base has no place. {_ADVICE}")

    def _tensor(self, name: str) -> np.ndarray:
        """Return one of the adapter's tensors, and note that it has been used."""
        if name not in self._keys:
            raise UserError(f"{self._path} has no tensor {name}")
        self._unused.discard(name)
        return tensor_in(self._path, self._keys[name])

    def _scale(self, module: str, rank: int) -> np.float32:
        """Return the factor on a module's `b @ a`: its alpha over its rank, or over the rank's root for rsLoRA."""
        patterns = self._config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
        alpha = next(alphas, self._config.get("lora_alpha", 8))
        return np.float32(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))


class AdaptedTensors(Tensors):
    """A base's tensors with an adapter's changes."""

    def __init__(self, name: str, prefix: str, aliases: dict[str, tuple[str, ...]], adapter: PeftAdapter) -> None:
        super().__init__(name, prefix, aliases)
        self._prefix = prefix
        self._adapter = adapter

    def __getitem__(self, name: str) -> np.ndarray:
        names = dict.fromkeys([name, name.removeprefix(self._prefix)])  # the adapter's base may have had no head
        return self._adapter.applied(tuple(names), super().__getitem__(name))
