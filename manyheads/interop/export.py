"""`manyheads export`: write a model for another library, and check it there."""

import gc
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from manyheads.checkpoint.model_folder import ModelCard, ModelFolder
from manyheads.errors import UserError
from manyheads.files import new_folder
from manyheads.interop import to_ctranslate2, to_peft, to_transformers
from manyheads.interop.check import Check, Exported
from manyheads.interop.families.base import Family
from manyheads.interop.families.remote_code import RemoteCode
from manyheads.interop.formats import family_for, obstacle
from manyheads.memory import free_memory
from manyheads.model.description import describe
from manyheads.wording import plural

_PACKAGES = {"huggingface": "transformers", "peft": "peft", "ctranslate2": "ctranslate2"}


def export(model: Path, target: str, output: Path, precision: str, family_name: str | None = None) -> str:
    """Write a model in the format `target`, check it in that library, and return what to tell the user.

    Writing takes a file's worth of memory for transformers. The check takes a whole model's, for each in turn, and is
    left out if that much is not free.
    """
    folder = ModelFolder.find(model)
    card = folder.card
    if family_name and target == "ctranslate2":
        raise UserError("--family is for transformers")
    if target != "ctranslate2" and precision != "fp32":
        raise UserError("--precision is for CTranslate2: transformers takes its dtype as it loads a model")
    family = family_for(card.task, card.model, family_name)
    reason = obstacle(target, card.task, card.tokenizer, card.model, family_name)
    if not reason and target == "peft":
        reason = to_peft.obstacle(family, card)
    if reason:
        raise UserError(reason)
    package = _PACKAGES[target]
    if not find_spec(package):
        raise UserError(f"this export needs {package}: pip install {package}")
    size = 4 * describe(card.model, card.vocab_size).parameter_count()
    free = free_memory()
    if size > free and target == "ctranslate2":
        raise UserError(
            f"CTranslate2 writes a model whole, which takes {size / 2**30:.0f} GiB, and {free / 2**30:.0f} are free"
        )
    folder.weights.verify()

    write, load = _writer_and_loader(target, family, folder, precision)
    with new_folder(output) as written:
        write(written)
        verdict = f"It was not checked, which takes {size / 2**30:.0f} GiB of memory: {free / 2**30:.0f} are free."
        if size <= free:
            gc.collect()  # models have cycles, and one must go before the next comes
            check = Check(folder)
            gc.collect()
            exported = load(written)
            verdict = check.verdict(exported, precision) + exported.caveat
    return "\n".join([f"Exported to {output}. {verdict}", *_notes(target, family, card, output)])


def _writer_and_loader(
    target: str, family: Family, folder: ModelFolder, precision: str
) -> tuple[Callable[[Path], None], Callable[[Path], Exported]]:
    """Return a function that writes the export into a folder, and one that loads it from there in its library."""
    if target == "peft":
        return partial(to_peft.write, family, folder), partial(to_peft.loaded, family, folder)
    if target == "ctranslate2":
        return partial(to_ctranslate2.write, folder, precision), partial(to_ctranslate2.Ctranslate2Model, folder)
    write = partial(to_transformers.write, family, folder)
    return write, partial(to_transformers.TransformersModel, family, folder.card)


def _notes(target: str, family: Family, card: ModelCard, output: Path) -> list[str]:
    """Return lines that tell the user what they must know to use this export."""
    notes = [f"Put this before each source: {card.prefix}"] if card.prefix else []
    if card.prompt:
        as_message = ", as a user's message in any chat template, with thinking off" if card.chat else ""
        notes.append(f"Put each source into this prompt{as_message}: {card.prompt!r}")
    if target == "ctranslate2":
        notes.append(
            f"Give translate_batch the options in {output / to_ctranslate2.OPTIONS_FILE}: its own are not ours"
        )
    if target == "peft" and card.added_characters:
        notes.append(
            f"Fine-tuning added {plural(card.added_characters, 'character')} that the original model lacks, and the "
            "check was with them. On that base the adapter cannot read or write them: for that, export to huggingface"
        )
    if target == "huggingface" and isinstance(family, RemoteCode):
        notes.append(
            "No class of transformers fits it, so it has a modelling file: load it with trust_remote_code=True"
        )
    return notes
