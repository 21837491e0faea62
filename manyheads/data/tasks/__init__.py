"""How each task reads its rows, and what examples it makes of them."""

from collections.abc import Sequence
from pathlib import Path

from manyheads.data.tasks.base import Task
from manyheads.data.tasks.labelling import Classification, Tagging
from manyheads.data.tasks.language import LanguageModeling, MaskedLanguageModeling
from manyheads.data.tasks.sequences import Parsing, Translation

TASK_CLASSES: dict[str, type[Task]] = {
    "translation": Translation,
    "language_modeling": LanguageModeling,
    "masked_language_modeling": MaskedLanguageModeling,
    "classification": Classification,
    "tagging": Tagging,
    "parsing": Parsing,
}


def open_task(name: str, tokenizer: Path, labels: Sequence[str], max_length: int) -> Task:
    return TASK_CLASSES[name](tokenizer, labels, max_length)
