"""A model of transformers as a model folder, a tensor at a time. transformers itself is not needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from manyheads.checkpoint.model_folder import MODEL_FILE, ModelCard
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, write_index, write_tensor_shards
from manyheads.config.reading import validate
from manyheads.config.schema import DecodeConfig, ModelConfig
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import UserError
from manyheads.files import new_folder, sha256_of_file
from manyheads.interop.families.base import Family, families
from manyheads.interop.families.t5_tokenizer import read_json
from manyheads.interop.weights import fused
from manyheads.model.description import describe

_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json", "spiece.model", "*token*.json"]


def import_model(name: str, output: Path, prefix: str | None, family_name: str | None = None) -> str:
    with new_folder(output) as folder:
        theirs = read_json(_fetch(name, _FILES[:1]) / "config.json")
        family = _family_of(theirs, name, families(family_name))
        tensors = _Tensors(source := _fetch(name, _FILES))
        model = validate(ModelConfig, family.our_config(theirs, tensors), f"{name}/config.json")
        rows = family.our_tokenizer(source, theirs, tensors, folder / TOKENIZER_FILE)
        description = describe(model, len(rows))

        def read(ours: str) -> np.ndarray:
            values = tensors[family.their_name(model, ours)]
            return values[rows] if ours.startswith("embeddings.") else values

        try:
            shards = (TensorShard(key, values.shape, 0, values.ravel()) for key, values in fused(description, read))
            write_index(folder, WEIGHTS, [write_tensor_shards(folder, WEIGHTS, 0, shards)])
        except ValueError as error:
            raise UserError(f"{name}: the weights do not have the sizes that config.json gives: {error}") from None
        ModelCard(
            model=model,
            decode=DecodeConfig(length_penalty_form="power"),
            vocab_size=len(rows),
            tokenizer_sha256=sha256_of_file(folder / TOKENIZER_FILE),
            source_lang=None,
            target_lang=None,
            prefix=prefix,
            steps=[],
            trained_to=0,
        ).write(folder / MODEL_FILE)
    return f"Imported {description.parameter_count():,} parameters into {output}"


def _fetch(name: str, files: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # the hub's client has many kinds, and its HTTP library more
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(f"{name} is not a folder here, and cannot be fetched from the hub: {reason}") from None


def _family_of(theirs: dict[str, Any], name: str, candidates: list[Family]) -> Family:
    by_type = {model_type: family for family in candidates for model_type in family.model_types}
    if (family := by_type.get(str(theirs.get("model_type")))) is None:
        raise UserError(
            f"{name} has model_type={theirs.get('model_type')}, and only {' and '.join(by_type)} can be imported"
        )
    family.check(theirs, name)
    return family


class _Tensors:
    """Those of one safetensors file or of several, as fp32."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in (folder / Path(name).name for name in names):
            if not path.exists():
                raise UserError(f"there is no {path}. Only safetensors are read, since a .bin file is a pickle")
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise UserError(f"{self._folder} has no tensor {name}: is it a whole encoder-decoder model?")
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name).float().numpy()
