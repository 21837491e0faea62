"""Trained models with their task, ready to answer."""

from collections.abc import Sequence
from typing import NamedTuple

from manyheads.checkpoint.model_folder import Languages, ModelCard, ModelDescription, ModelFolder
from manyheads.config.resolved import DataSpec, ModelSpec
from manyheads.data.task_data import task_of
from manyheads.decoding.ensemble import Ensemble
from manyheads.decoding.restore import load_for_inference
from manyheads.errors import UserError
from manyheads.parallel.grid import Grid
from manyheads.tasks.base import Task


class Trained(NamedTuple):
    """One or more loaded models as an ensemble, with their task."""

    task: Task
    ensemble: Ensemble


def trained_task(folders: Sequence[ModelDescription], data: DataSpec | None = None) -> Task:
    """Return the task of some stored models, with the first one's vocabulary and the least of their input limits."""
    card = folders[0].card
    cards = [folder.card for folder in folders]
    data = data or DataSpec(task=card.task).model_copy(update={"prompt": card.prompt, "chat": card.chat})
    task = task_of(
        data.model_copy(update={"vocab_type": card.tokenizer, "is_for_a_decoder_alone": not card.model.encoder_layers})
    )
    limit = min(
        task.input_limit(member.max_length, member.model.for_task(data.task).positions_a_side) for member in cards
    )
    return task.with_vocabulary(folders[0].tokenizer_file, card.labels, limit)


def resolved_model(folder: ModelFolder) -> ModelSpec:
    """Return the spec of a stored model, with what its task has to tell it."""
    card = folder.card
    task: Task = task_of(DataSpec(task=card.task).model_copy(update={"vocab_type": card.tokenizer}))
    return task.resolve(card.model, folder.tokenizer_file, card.labels)


def load_trained(
    folders: Sequence[ModelFolder],
    grid: Grid,
    precision: str = "auto",
    data: DataSpec | None = None,
    languages: Languages | None = None,
) -> Trained:
    """Load stored models onto the grid as one ensemble. Refuse models that differ in tokenizer, task or labels.

    `data` is the config of the run that the model is from, if it is at hand.
    """
    first = folders[0]
    card = folders[0].card
    for folder in folders:
        if folder.card.tokenizer_sha256 != card.tokenizer_sha256:
            raise UserError(f"{folder.path} and {first.path} have other tokenizers, so they make no ensemble")
        if (folder.card.task, folder.card.labels) != (card.task, card.labels):
            raise UserError(f"{folder.path} and {first.path} differ in task or labels, so they make no ensemble")
        if _prompting(folder.card) != _prompting(card):
            raise UserError(f"{folder.path} and {first.path} read other prompts or contexts, so they make no ensemble")
    source_lang, target_lang = languages or (card.source_lang, card.target_lang)
    task = trained_task(folders, data).between(source_lang, target_lang)
    specs = [resolved_model(folder).for_task(task.data.task) for folder in folders]
    models = [load_for_inference(folder, spec, grid, precision) for folder, spec in zip(folders, specs, strict=True)]
    return Trained(task, Ensemble(models, task.tokenizer, context=card.carried))


def _prompting(card: ModelCard) -> tuple:
    """Return all that decides the tokens which a model is given for a source."""
    return card.prompt, card.chat, card.model.is_prompted, card.context and card.carried
