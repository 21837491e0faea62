"""The kinds of output that a task can have. Imports and exports match models to transformers' classes by them."""

from typing import NamedTuple


class Head(NamedTuple):
    """What lies on top of a task's last layer."""

    name: str  # as transformers' AutoModelFor classes have it
    berts_transform: str | None = None  # `model.output_transform`, when the task is fine-tuned from BERT


TEXT_FOR_TEXT = Head("Seq2SeqLM")
NEXT_TOKEN = Head("CausalLM")
HIDDEN_TOKENS = Head("MaskedLM", "masked")
LABEL_FOR_TEXT = Head("SequenceClassification", "pooler")
LABEL_FOR_WORDS = Head("TokenClassification")
SPAN = Head("QuestionAnswering")
