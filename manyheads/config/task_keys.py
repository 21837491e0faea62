"""What a task says about a config's other keys: their defaults, and which of them it takes."""

from collections.abc import Iterator
from typing import Any

from manyheads.config.choice import MetricChoice, TaskChoice
from manyheads.config.corpora import CorpusConfig, OneFile, Sampled, Synthetic, Translated
from manyheads.config.data import DataConfig
from manyheads.config.model import ModelConfig
from manyheads.config.policy import keys_with
from manyheads.config.section import Section
from manyheads.wording import plural


def with_task_defaults(values: dict[str, Any], task: TaskChoice) -> dict[str, Any]:
    """Return the values with the task's defaults, and without a stack that it lacks. So any size serves any task."""
    defaults = dict(task.cls.defaults)
    defaults["train"] = {"best_by": _chief_score(task)} | defaults.get("train", {})
    unused_stacks = [stack for stack in ("encoder", "decoder") if stack not in task.cls.stacks]
    fixed = {"model": {f"{stack}_layers": 0 for stack in unused_stacks}}
    completed = dict(values)
    for section in {*fixed, *defaults}:
        given = values.get(section, {})
        if isinstance(given, dict):
            completed[section] = defaults.get(section, {}) | given | fixed.get(section, {})
    return completed


def _chief_score(task: TaskChoice) -> str:
    """Return the name of the score that chooses the best checkpoint by default."""
    if task.cls.scores:
        return task.cls.scores[0]
    if task.cls.metrics:
        return MetricChoice(name=task.cls.metrics[0]).cls.scores[0]
    return "loss"


def check_model_suits(model: ModelConfig, task: TaskChoice) -> None:
    """Raise a ValueError if the model lacks a stack that the task needs, or has a key that the task does not take."""
    for stack in task.cls.stacks:
        if not getattr(model, f"{stack}_layers") and stack not in task.cls.optional_stacks:
            raise ValueError(f"task={task} needs model.{stack}_layers of 1 or more")
    if model.guided_alignment and not model.encoder_layers and "encoder" in task.cls.stacks:
        raise ValueError("model.guided_alignment guides cross-attention, which a decoder alone lacks")
    for key in _keys_in_use(model, "model"):
        if key not in task.cls.accepts:
            raise ValueError(f"{key} is not for task={task}")


def check_data_suits(data: DataConfig, task: TaskChoice) -> None:
    """Raise a ValueError if the task cannot read a corpus, or does not take a key that is set."""
    for corpus in data.corpora:
        _check_columns(corpus, task, task.cls.training_columns if corpus in data.train else ())
    for key in (*_keys_in_use(data, "data"), *_keys_in_use(data.clean, "data.clean")):
        if key not in task.cls.accepts:
            raise ValueError(f"{key} is not for task={task}")
    for corpus in data.corpora:
        for key in _corpus_keys_in_use(corpus):
            if key not in task.cls.accepts:
                raise ValueError(f"a corpus with `{key}` is not for task={task}")


def _keys_in_use(section: Section, prefix: str) -> Iterator[str]:
    """Yield the keys that only some tasks take, where they do not have their defaults."""
    for key in sorted(keys_with(type(section), needs_task=True)):
        value = getattr(section, key)
        if value and value != type(section).model_fields[key].default:
            yield f"{prefix}.{key}"


def _corpus_keys_in_use(corpus: CorpusConfig) -> Iterator[str]:
    """Yield the keys of this corpus that only some tasks take."""
    for key in ("tag", "synthetic", "documents", "document_column", "document_ids", "alignments"):
        if getattr(corpus, key, None):
            yield key
    if isinstance(corpus, Translated):
        yield "translated_by"
    if corpus.direction != "forward":
        yield "direction"


def _check_columns(corpus: CorpusConfig, task: TaskChoice, of_numbers: tuple[str, ...]) -> None:
    """Refuse a corpus that cannot have the task's columns, and these columns of numbers after them."""
    if of_numbers and not isinstance(corpus, OneFile):
        raise ValueError(f"task={task} trains on the column {of_numbers[0]} too: give each corpus as a table's `path`")
    needed = [*map(str, task.cls.columns()), *of_numbers]
    given = getattr(corpus, "columns", None) or ()
    if (isinstance(corpus, Sampled) or getattr(corpus, "rejected", None)) and not task.cls.target_is_text:
        raise ValueError(f"a corpus with `sampled_by` or `rejected` is not for task={task}")
    if getattr(corpus, "rejected", None) and len(given) > 2:
        raise ValueError(f"beside `rejected`, columns={given} must name only the source's and the chosen text's")
    if isinstance(corpus, OneFile) and 0 < len(given) < len(needed):
        if len(needed) > 2:
            raise ValueError(f"columns={given} must name these in turn: {', '.join(needed)}")
        raise ValueError(f"columns={given} must name the source's column and then the target's or the label's")
    if len(given) > len(needed) and not task.cls.target_is_text:
        raise ValueError(f"task={task} reads {plural(len(needed), 'column')}, and `columns` names more")
    if not isinstance(corpus, OneFile | Synthetic) and task.cls.reads_one_file:
        raise ValueError(f"task={task} reads one file: give it as `path`, and not as `source` and `target`")
