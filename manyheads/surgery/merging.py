"""`manyheads merge`: a weighted mean of models that were tuned from one base, a file's worth of tensors at a time."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, files_for, write_index, write_tensor_file
from manyheads.config.policy import keys_with
from manyheads.config.resolved import ModelSpec
from manyheads.config.support import shown
from manyheads.errors import UserError
from manyheads.files import new_folder
from manyheads.model.description import describe

_COMPARED_VALUES = 1 << 14  # of each matrix
_LEAST_LIKENESS = 0.05  # a cosine. Matrices from other starts have one within about 0.01 of zero


def merge(models: Sequence[Path], weights: Sequence[float] | None, output: Path) -> str:
    """Write the mean to `output`, and return what to tell the user. Its task and its settings are the first model's."""
    shares = _shares(weights or [1.0] * len(models), len(models))
    folders = [ModelFolder.find(path) for path in models]
    first = folders[0]
    shapes = describe(first.card.model, first.card.vocab_size).shapes
    for folder in folders:
        _check_is_alike(folder, first)
    with new_folder(output) as written:
        for folder in folders:
            folder.weights.verify()
        for folder in folders[1:]:
            _check_has_one_base(folder, first, shapes)
        indexes = []
        for number, parts in enumerate(files_for(shapes)):
            shards = [
                TensorShard(name, shapes[name], start, _mean(folders, shares, name, start, stop))
                for name, start, stop in parts
            ]
            indexes.append(write_tensor_file(written, WEIGHTS, 0, number, shards))
        write_index(written, WEIGHTS, indexes)
        card = first.card.model_copy(update={"lora": None, "made_from": {}, "precision": first.precision})
        card.write_with_tokenizer(written, first.tokenizer_file.read_bytes())
    terms = " + ".join(f"{share:.3g} x {path}" for share, path in zip(shares, models, strict=True))
    return f"{output} is {terms}"


def _shares(weights: Sequence[float], count: int) -> list[float]:
    """Return the weights scaled to add up to 1."""
    if count < 2:
        raise UserError("give two models or more")
    if len(weights) != count:
        raise UserError(f"give --weight once for each of the {count} models, or not at all")
    if not (0 < sum(weights) < math.inf):
        raise UserError("the weights must add up to more than 0")
    return [weight / sum(weights) for weight in weights]


def _mean(folders: list[ModelFolder], shares: list[float], name: str, start: int, stop: int) -> np.ndarray:
    """Return a range of one tensor's mean, with any adapters added to their matrices."""
    total = np.zeros(stop - start)
    for folder, share in zip(folders, shares, strict=True):
        total += np.float64(share) * folder.merged.read(name, start, stop)
    return total.astype(np.float32)


def _check_is_alike(folder: ModelFolder, first: ModelFolder) -> None:
    """Refuse a model whose tensors do not mean what the first one's do."""
    cannot = f"{folder.path} cannot be merged with {first.path}"
    if (folder.card.tokenizer_sha256, folder.card.labels) != (first.card.tokenizer_sha256, first.card.labels):
        raise UserError(
            f"{cannot}: they have other tokenizers or labels. A fine-tune may have added tags or characters"
        )
    unimportant = keys_with(ModelSpec, only_in_training=True)
    wanted = first.card.model.model_dump(mode="json", exclude=unimportant)
    for key, value in folder.card.model.model_dump(mode="json", exclude=unimportant).items():
        if value != wanted[key]:
            raise UserError(f"{cannot}: it has model.{key}={shown(value)}, and not {shown(wanted[key])}")


def _check_has_one_base(folder: ModelFolder, first: ModelFolder, shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse models whose layers have nothing in common. Their units lie in other orders, so their mean is noise."""
    cosines = []
    for name, shape in shapes.items():
        if len(shape) > 1 and name.startswith(("encoder.", "decoder.")):
            one, other = (
                each.merged.read(name, 0, min(math.prod(shape), _COMPARED_VALUES)) for each in (folder, first)
            )
            cosines.append(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), np.float32(1e-30)))
    if np.median(cosines) < _LEAST_LIKENESS:
        raise UserError(
            f"{folder.path} and {first.path} were not tuned from one model, so their mean would be noise. To use them "
            "together, give both to `translate` as an ensemble"
        )
