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
    """Return why such a model cannot be exported to the format `target`, or None if it can."""
    if not issubclass(tokenizer.cls, SentencePiece | HuggingFace):
        return f"an export cannot carry the tokenizer {tokenizer}"
    if target == "ctranslate2":
        if task.cls.command != "translate":
            return f"only translation models are written for CTranslate2, and this one is for {task}"
        if not model.encoder_layers:
            return "export a decoder alone to huggingface, and give that to CTranslate2's ct2-transformers-converter"
        library = "ctranslate2"
        misfits = to_ctranslate2.misfits(model)
    else:
        library = "transformers"
        misfits = family_for(task, model, family).misfits(model, head_of(task, model))
    return f"{library} cannot express this model: {'; '.join(misfits)}" if misfits else None


def family_for(task: TaskChoice, model: ModelSpec, name: str | None) -> Family:
    """Return the family to export a model as: the one named, the one that it came from, or else the first that fits.

    If none fits, it is the last built-in one, which has a modelling file.
    """
    *candidates, last = families(name)
    origins = [family for family in candidates if model.origin in family.model_types]
    others = [family for family in candidates if family.takes_any and not origins]
    return next((family for family in origins + others if not family.misfits(model, head_of(task, model))), last)
