"""Which column, key or part of a file holds the source and which the target, or the text and its labels."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from manyheads.config.corpora import Format, Reading
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.languages import code_of_tag, language_code, language_words, scripts_differ
from manyheads.data.corpora.text import single_spaced
from manyheads.errors import UserError

_OR = "\x1f"  # between alternatives. It is white space, so no text that has been tidied has one
_FILLER_WORDS = {"text", "txt", "sentence", "sentences", "segment"}
_OFTEN_ROW_NUMBERS = ("id", "no", "nr")  # and also Indonesian, Norwegian and Ndebele
_LONGEST_NAME = 60

Item = TypeVar("Item")


# What a cell may hold. A list in it is read as the words or the tags of a sentence, as the sentences of a text, or as
# alternatives, which may be numbers; or as the messages of a conversation.
Content = Literal["text", "label", "words", "tags", "sentences", "alternatives", "alternative numbers", "conversation"]


@dataclass(frozen=True)
class Role:
    """What a task wants of one column. The readers know only this, and no task."""

    name: str
    headings: Collection[str] = ()  # that it may have besides its name, in lower case
    content: Content = "text"
    is_input: bool = True  # of the model. In a table of two columns and no header, the input comes first
    has_language: bool = False  # then it may also be headed by that language's name or code
    # For the first column: tells the format of a file that may not go by its name, or returns None.
    find_format: Callable[[Input, Sequence["Side"], Reading], Format | None] | None = None

    def __str__(self) -> str:
        return self.name


SOURCE = Role("source", {"src", "original", "input"}, has_language=True)
TARGET = Role(
    "target",
    {"tgt", "trg", "translation", "output", "reference", "ref", "hypothesis", "hyp"},
    is_input=False,
    has_language=True,
)
TEXT = Role("text", {"sentence", "document", "content", "query", "question", "utterance", "review", "tweet", "input"})
LABEL = Role(
    "label",
    {"labels", "category", "class", "intent", "sentiment", "topic", "target", "output"},
    content="label",
    is_input=False,
)


class Side(NamedTuple):
    """A column that is looked for in a file."""

    role: Role
    lang: str | None = None
    column: str | None = None  # a name, or a number from 1

    @property
    def number(self) -> int | None:
        """The column's number from 1, if it was asked for by number."""
        return int(self.column) if self.column and self.column.isdecimal() else None

    def candidates(self, names: Sequence[str]) -> list[int]:
        """Return the indices of the names that fit this side best, or none. Nested keys are joined by dots."""
        if self.number is not None:
            return [self.number - 1] if 0 < self.number <= len(names) else []
        fits = [self._fit(name.strip().casefold()) for name in names]
        best = max(fits, default=0)
        return [place for place, fit in enumerate(fits) if fit == best and fit > 0]

    def is_heading(self, cell: str) -> bool:
        """Return whether a cell names this side's role or language, as a header would, whatever `column` says."""
        return self._replace(column=None)._fit(cell.strip().casefold()) > 0

    def _fit(self, name: str) -> int:
        """Return how well a heading in lower case fits this side: 0 for not at all, and more for a better fit."""
        if self.column:
            column = self.column.casefold()
            if name == column:
                return 2
            return 1 if f".{column}." in f".{name}." else 0
        if not self.role.has_language:
            name = name.replace(" ", "_")
            if name == self.role.name.casefold().replace(" ", "_"):
                return 2
            return 1 if name in self.role.headings else 0
        return self._fit_with_language(name)

    def _fit_with_language(self, name: str) -> int:
        """Return `_fit` for a side that may be headed by its language, which fits better than its role does."""
        if len(name) > _LONGEST_NAME or re.search(r"\s.*\.|\.(\s|$)", name):  # a sentence
            return 0
        *parents, last = [part for part in name.split(".") if part not in _FILLER_WORDS] or [""]
        if parents and parents[0] == "hyp":  # a system's output in a WMT file is never taken for the reference
            return 0
        words = set(re.findall(r"[^\W_]+", last)) - _FILLER_WORDS
        of_role = {self.role.name, *self.role.headings}
        of_language = language_words(self.lang) if self.lang else frozenset()
        if self.lang and code_of_tag(last) == language_code(self.lang) and name in _OFTEN_ROW_NUMBERS:
            return 1
        if self.lang and last.replace("_", "-") == self.lang.casefold().replace("_", "-"):
            return 4
        if self.lang and code_of_tag(last) == language_code(self.lang):
            return 0 if scripts_differ(last, self.lang) else 3
        if not words or not words <= of_role | of_language:
            return 0
        return 3 if words & of_language else 2


class ColumnsUnclear(UserError):
    """The error that a file's columns must be named. A command that has its own option for that rewords the advice."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. Set `columns`, by name or by number from 1"


def advising_column(items: Callable[[], Iterator[Item]]) -> Iterator[Item]:
    """Yield what `items` reads from a command's input, whose columns are named by --column and not in a config."""
    try:
        yield from items()
    except ColumnsUnclear as error:
        raise UserError(f"{error.problem}. Give --column, with a name or a number from 1") from None


def alternatives(cell: str) -> list[str]:
    """Return the texts that `with_alternatives` has joined into one cell."""
    return list(map(single_spaced, cell.split(_OR)))


def with_alternatives(texts: Iterable[str]) -> str:
    """Return one cell that holds all of these texts that are not blank, such as a question's right answers."""
    return _OR.join(filter(None, map(single_spaced, texts)))


def choose(names: Sequence[str], sides: Sequence[Side], where: str) -> list[int] | None:
    """Return each side's index among `names`, or None unless each has its own. Refuse a side that several fit."""
    places = []
    for side in sides:
        candidates = side.candidates(names)
        if len(candidates) > 1:
            raise ColumnsUnclear(
                f"{where}: the {side.role} could be {' or '.join(names[place] for place in candidates)}"
            )
        places += candidates
    return places if len(set(places)) == len(sides) else None


def not_found(names: Sequence[str], sides: Sequence[Side], where: str) -> UserError:
    """Return the error to raise when the sides are not among these names of columns."""
    wanted = " and ".join(side.column or side.lang or side.role.name for side in sides)
    shown = ", ".join(repr(name[:_LONGEST_NAME]) for name in names[:12])
    return ColumnsUnclear(f"{where}: cannot find {wanted} among {shown}")
