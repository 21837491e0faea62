"""Which models each library can express. It is known from a config, before any training."""

import json
from typing import Any

from manyheads.config.choice import TaskChoice, TokenizerChoice
from manyheads.config.schema import ModelConfig
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.interop import to_ctranslate2, to_transformers
from manyheads.interop.families.base import Family, families

FORMATS: dict[str, Any] = {"huggingface": to_transformers, "ctranslate2": to_ctranslate2}


def obstacle(
    target: str, task: TaskChoice, tokenizer: TokenizerChoice, model: ModelConfig, family: str | None = None
) -> str | None:
    """Why such a model cannot be exported to this format, if it cannot."""
    if task.cls.command != "translate":
        return f"only translation models can be exported, and this one is for {task}"
    if not issubclass(tokenizer.cls, SentencePiece):
        return f"an export needs a SentencePiece tokenizer, and this model has {tokenizer}"
    writer = nearest_family(model, family) if target == "huggingface" else FORMATS[target]
    if unfit := _unfit(model, writer.requirements(model)):
        return f"{FORMATS[target].PACKAGE} cannot express this model: {'; '.join(unfit.values())}"
    return None


def nearest_family(model: ModelConfig, name: str | None) -> Family:
    """First of all, one with the model's kind of positions."""

    def distance(family: Family) -> tuple[bool, int]:
        return "positions" in (unfit := _unfit(model, family.requirements(model))), len(unfit)

    return min(families(name), key=distance)


def _unfit(model: ModelConfig, requirements: dict[str, list]) -> dict[str, str]:
    def shown(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    values = model.model_dump() | {"d_k": model.key_size, "d_v": model.value_size}
    values |= {"attention": model.attention.name, "feed_forward": model.feed_forward.name}
    values |= {"kv_heads": None} if model.key_heads == model.heads else {}
    return {
        key: f"model.{key}={shown(values[key])} (it takes {' or '.join(map(shown, allowed))})"
        for key, allowed in requirements.items()
        if values[key] not in allowed
    }
