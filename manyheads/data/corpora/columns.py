"""Which column, key or part of a file holds the source and which the target, or the text and its labels."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from manyheads.data.corpora.languages import code_of_tag, language_code, language_words, scripts_differ
from manyheads.data.corpora.text import single_spaced
from manyheads.errors import UserError

Role = Literal[
    "source",
    "target",
    "text",
    "label",
    "words",
    "tags",
    "document",
    "summary",
    "first",
    "second",
    "relation",
    "question",
    "context",
    "answer",
    "answer_start",
]
SEVERAL = ("summary", "answer", "answer_start")  # the roles in which a list holds alternatives
_OR = "\x1f"  # between those. It is white space, so no text that has been tidied has one

_ROLE_WORDS = {
    "source": {"source", "src", "original", "input"},
    "target": {"target", "tgt", "trg", "translation", "output", "reference", "ref", "hypothesis", "hyp"},
}
_ROLE_NAMES = {  # of the roles that have no language
    "text": {"text", "sentence", "document", "content", "query", "question", "utterance", "review", "tweet", "input"},
    "label": {"label", "labels", "category", "class", "intent", "sentiment", "topic", "target", "output"},
    "relation": {
        "label",
        "labels",
        "category",
        "class",
        "gold_label",
        "entailment_judgment",
        "is_duplicate",
        "quality",
    },
    "words": {"words", "tokens", "text", "sentence"},
    "tags": {"tags", "labels", "ner_tags", "pos_tags", "ner", "upos"},
    "document": {"article", "story", "text", "source", "src", "dialogue", "content", "body", "input"},
    "summary": {"summaries", "highlights", "headline", "target", "tgt", "tldr", "abstract", "reference", "output"},
    "first": {
        "sentence1",
        "sentence_1",
        "sentence_a",
        "text1",
        "text_a",
        "question1",
        "premise",
        "question",
        "#1_string",
    },
    "second": {
        "sentence2",
        "sentence_2",
        "sentence_b",
        "text2",
        "text_b",
        "question2",
        "hypothesis",
        "sentence",
        "#2_string",
    },
    "question": {"query"},
    "context": {"passage", "paragraph"},
    "answer": {"answers", "answers.text", "answer_text"},
    "answer_start": {"answers.answer_start"},
}
_FILLER_WORDS = {"text", "txt", "sentence", "sentences", "segment"}
_OFTEN_ROW_NUMBERS = ("id", "no", "nr")  # and also Indonesian, Norwegian and Ndebele
_LONGEST_NAME = 60


class Side(NamedTuple):
    role: Role
    lang: str | None = None
    column: str | None = None  # a name, or a number from 1

    @property
    def number(self) -> int | None:
        return int(self.column) if self.column and self.column.isdecimal() else None

    @property
    def is_second(self) -> bool:
        """Of two columns with no header."""
        return self.role in ("target", "label", "tags", "summary")

    def candidates(self, names: Sequence[str]) -> list[int]:
        """The places of the names that fit this side best. Nested keys are joined by dots."""
        if self.number is not None:
            return [self.number - 1] if 0 < self.number <= len(names) else []
        fits = [self._fit(name.strip().casefold()) for name in names]
        best = max(fits, default=0)
        return [place for place, fit in enumerate(fits) if fit == best > 0]

    def is_heading(self, cell: str) -> bool:
        return self._replace(column=None)._fit(cell.strip().casefold()) > 0

    def _fit(self, name: str) -> int:
        if self.column:
            column = self.column.casefold()
            return 2 if name == column else 1 if f".{column}." in f".{name}." else 0
        if self.role in _ROLE_NAMES:
            name = name.replace(" ", "_")
            return 2 if name == self.role else 1 if name in _ROLE_NAMES[self.role] else 0
        if len(name) > _LONGEST_NAME or re.search(r"\s.*\.|\.(\s|$)", name):  # a sentence
            return 0
        *parents, last = [part for part in name.split(".") if part not in _FILLER_WORDS] or [""]
        if parents[:1] == ["hyp"]:  # a system's output in a WMT file is never taken for the reference
            return 0
        words = set(re.findall(r"[^\W_]+", last)) - _FILLER_WORDS
        of_role, of_language = _ROLE_WORDS[self.role], language_words(self.lang) if self.lang else frozenset()
        if self.lang and code_of_tag(last) == language_code(self.lang) and name in _OFTEN_ROW_NUMBERS:
            return 1
        if self.lang and last.replace("_", "-") == self.lang.casefold().replace("_", "-"):
            return 4
        if self.lang and code_of_tag(last) == language_code(self.lang):
            return 0 if scripts_differ(last, self.lang) else 3
        return (3 if words & of_language else 2) if words and words <= of_role | of_language else 0


def alternatives(cell: str) -> list[str]:
    return list(map(single_spaced, cell.split(_OR)))


def with_alternatives(texts: Iterable[str]) -> str:
    return _OR.join(filter(None, map(single_spaced, texts)))


def choose(names: Sequence[str], sides: Sequence[Side], where: str) -> list[int] | None:
    """Each side's place among `names`, or None if one is not there."""
    places = []
    for side in sides:
        found = side.candidates(names)
        if len(found) > 1:
            raise UserError(
                f"{where}: the {side.role} could be {' or '.join(names[place] for place in found)}. Set `columns`"
            )
        places += found
    return places if len(set(places)) == len(sides) else None


def not_found(names: Sequence[str], sides: Sequence[Side], where: str) -> UserError:
    wanted = " and ".join(side.column or side.lang or side.role for side in sides)
    shown = ", ".join(repr(name[:_LONGEST_NAME]) for name in names[:12])
    return UserError(f"{where}: cannot find {wanted} among {shown}. Set `columns`, by name or by number from 1")
