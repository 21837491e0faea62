"""What the config knows of each task. `data/tasks` reads its examples, and `evaluation/tasks` answers and scores."""

from typing import Any, Literal, NamedTuple

TaskName = Literal[
    "translation", "language_modeling", "masked_language_modeling", "classification", "tagging", "parsing"
]


class TaskKind(NamedTuple):
    stacks: tuple[str, ...]
    command: str  # that uses the trained model
    columns: int  # that a row of a table needs
    has_labels: bool  # as its outputs, in place of the tokenizer's pieces
    scores: tuple[str, ...]  # the chief one first
    defaults: dict[str, dict[str, Any]]  # by section, where they are not the schema's

    def input_limit(self, trained_length: int | None, max_positions: int) -> int:
        """A single stack divides a long text into the lengths that it knows. A translation cannot be divided."""
        return max_positions if self.stacks[1:] else trained_length or max_positions


_BOTH, _ENCODER, _DECODER = ("encoder", "decoder"), ("encoder",), ("decoder",)
_BY_LIKELIHOOD = {"train": {"best_by": "loss", "label_smoothing": 0}}
_OF_LABELS = ("accuracy", "precision", "recall", "f1")

TASKS: dict[str, TaskKind] = {
    "translation": TaskKind(_BOTH, "translate", 2, False, ("bleu", "chrf"), {}),
    "language_modeling": TaskKind(_DECODER, "generate", 1, False, ("bits_per_byte", "perplexity"), _BY_LIKELIHOOD),
    "masked_language_modeling": TaskKind(_ENCODER, "predict", 1, False, ("accuracy", "perplexity"), _BY_LIKELIHOOD),
    "classification": TaskKind(_ENCODER, "predict", 2, True, _OF_LABELS, {"train": {"best_by": "accuracy"}}),
    "tagging": TaskKind(
        _ENCODER,
        "predict",
        2,
        True,
        ("span_f1", "span_precision", "span_recall", *_OF_LABELS),
        {"train": {"best_by": "span_f1"}},
    ),
    "parsing": TaskKind(
        _BOTH,
        "predict",
        2,
        True,
        ("f1", "precision", "recall", "exact_match", "tag_accuracy"),
        {"train": {"best_by": "f1"}, "decode": {"max_extra_tokens": 300}},
    ),
}

LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")


def title_of(score: str) -> str:
    return score.replace("_", " ").replace("f1", "F1").replace("bleu", "BLEU")


def with_task_defaults(values: Any) -> Any:
    """A config's values, with what follows from its task. So any size of model serves any task."""
    if not isinstance(values, dict) or not (kind := TASKS.get(str(task := values.get("task", "translation")))):
        return values
    fixed: dict[str, dict[str, Any]] = {
        "data": {"task": task},
        "model": {f"{stack}_layers": 0 for stack in _BOTH if stack not in kind.stacks},
    }
    values = dict(values)
    for section in ("data", "model", "train", "decode"):
        if isinstance(given := values.get(section, {}), dict):
            values[section] = kind.defaults.get(section, {}) | given | fixed.get(section, {})
    return values
