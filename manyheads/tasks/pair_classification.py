"""One label for two texts, such as whether the first entails the second."""

from collections.abc import Sequence

from manyheads.data.corpora.columns import Role
from manyheads.data.corpora.inputs import Place, Row
from manyheads.data.corpora.text import single_spaced
from manyheads.data.task_data import Nouns
from manyheads.tasks.base import two_texts
from manyheads.tasks.classification import Classification

FIRST = Role(
    "first",
    {"sentence1", "sentence_1", "sentence_a", "text1", "text_a", "question1", "premise", "question", "#1_string"},
)
SECOND = Role(
    "second",
    {"sentence2", "sentence_2", "sentence_b", "text2", "text_b", "question2", "hypothesis", "sentence", "#2_string"},
)
RELATION = Role(
    "relation",
    {"label", "labels", "category", "class", "gold_label", "entailment_judgment", "is_duplicate", "quality"},
    "label",
)


class PairClassification(Classification):
    """A row's input is the two texts, with a tab between them."""

    roles = (FIRST, SECOND, RELATION)
    inputs = 2
    reads_one_file = True
    nouns = Nouns(example="pair")

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """SNLI and MNLI have a dash where there is no label."""
        _, label = super().checked(place, ("", "" if row[2].strip() == "-" else row[2]), labels)
        texts = list(map(single_spaced, row[:2]))
        return "\t".join(texts) if all(texts) else "", label

    def ids_of(self, inputs: Sequence[str]) -> list[list[int]]:
        """Where there is no room for both, the longer loses its end. That is put last, where the caller cuts."""
        pairs, separator = list(map(two_texts, inputs)), self.tokenizer.separator
        firsts, seconds = (self.tokenizer.encode([pair[side] for pair in pairs]) for side in (0, 1))
        room = self.room - len(separator)
        kept = (max(room - len(second), room // 2) for second in seconds)
        return [[*a[:n], *separator, *b, *a[n:]] for a, b, n in zip(firsts, seconds, kept, strict=True)]
