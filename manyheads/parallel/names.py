"""Parts of a model, by the names of their parameters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

HEAD = "embeddings.labels"
HEADS = (HEAD, "transform.pooler")
_STACKS = {
    "encoder": ("encoder_norm", "positions.source", "source_norm"),
    "decoder": ("decoder_norm", "positions.target", "target_norm"),
}


def is_among(parameter: str, parts: Iterable[str]) -> bool:
    """Return whether the parameter of this name belongs to any of these parts of the model.

    A part is a parameter's name, the start of one, or a glob. A stack has its norms and its positions.

    A task's head is stored among the embeddings, but only a part that says `labels` has it.
    """
    parts = [part for part in parts if "labels" in part or not parameter.startswith(HEAD)]
    names = (name for part in parts for name in (part, *_STACKS.get(part, ())))
    return any(fnmatchcase(parameter, name) or fnmatchcase(parameter, f"{name}.*") for name in names)
