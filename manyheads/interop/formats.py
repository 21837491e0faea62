"""Which models each library can express. It is known from a config, before any training."""

from manyheads.config.choice import TaskChoice, TokenizerChoice
from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.hugging_face import HuggingFace
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.interop import to_ctranslate2
from manyheads.interop.families.base import Family, families, head_of

FORMATS = ("huggingface", "ctranslate2")  # of whole models


def obstacle(
    target: str, task: TaskChoice, tokenizer: TokenizerChoice, model: ModelSpec, family: str | None = None
) -> str | None:
    """Why such a model cannot be exported to this format, if it cannot."""
    if not issubclass(tokenizer.cls, SentencePiece | HuggingFace):
        return f"an export cannot carry the tokenizer {tokenizer}"
    if target == "ctranslate2":
        if task.cls.command != "translate":
            return f"only translation models are written for CTranslate2, and this one is for {task}"
        library, misfits = "ctranslate2", to_ctranslate2.misfits(model)
    else:
        library, misfits = "transformers", family_for(task, model, family).misfits(model, head_of(task))
    return f"{library} cannot express this model: {'; '.join(misfits)}" if misfits else None


def family_for(task: TaskChoice, model: ModelSpec, name: str | None) -> Family:
    """The one that it was imported from, or else the first that fits. The last has a modelling file."""
    *candidates, last = families(name)
    own = [family for family in candidates if model.origin in family.model_types]
    others = [family for family in candidates if family.takes_any and not own]
    return next((family for family in own + others if not family.misfits(model, head_of(task))), last)
