"""Extractive question answering, as in BERT: the answer is the span of the context with the best start and end.

Each token has two logits. An example has a label in the place of each token, which only asks for them, and then two
more: those of the answer's first token and its last.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
from pydantic import Field

from manyheads.config.corpora import Format, Reading
from manyheads.config.decode import DecodeConfig
from manyheads.config.schema import Config
from manyheads.config.seams import LOSSES
from manyheads.config.section import Count, Section
from manyheads.data.corpora.columns import Role, Side, alternatives, with_alternatives
from manyheads.data.corpora.inputs import Input, Place, Row
from manyheads.data.corpora.rows import first_bytes
from manyheads.data.corpora.text import single_spaced
from manyheads.data.examples import Examples, Labelled
from manyheads.data.task_data import Nouns
from manyheads.errors import UserError
from manyheads.tasks.base import BLANK, Prediction, Task, two_texts
from manyheads.tasks.heads import SPAN, Head

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from torch import Tensor

    from manyheads.decoding.ensemble import Ensemble
    from manyheads.model.losses.base import Output

LABELS = ["start", "end"]


def _find_format(file: Input, sides: Sequence[Side], reading: Reading) -> Format | None:
    """Tell SQuAD's own JSON from a list of rows."""
    is_squad = file.name.suffix == ".json" and re.search(rb'"paragraphs"\s*:', first_bytes(file))
    return "squad" if is_squad else None


QUESTION = Role("question", {"query"}, find_format=_find_format)
CONTEXT = Role("context", {"passage", "paragraph"})
ANSWER = Role("answer", {"answers", "answers.text", "answer_text"}, "alternatives")
ANSWER_START = Role("answer_start", {"answers.answer_start"}, "alternative numbers")


class _Window(NamedTuple):
    """A question with as much of its context as fits in one example."""

    row: int
    ids: list[int]  # the question's, and then some of the context's
    first: int  # the place of those in the example
    offsets: list[tuple[int, int]]  # and their characters in the context


def _start_of(answer: str, context: str, offset: str) -> int | None:
    """Return where in the context the answer starts, given the corpus's `offset`, or None if it is not there.

    pandas writes 4 as 4.0. An offset may count carriage returns that were dropped in reading.
    """
    if not re.fullmatch(r"\d{1,9}(\.0)?", offset):
        return None
    stated = int(float(offset))
    earliest = max(stated - context.count("\n"), 0)
    for at in range(stated, earliest - 1, -1):
        rest = context[at:].lstrip()
        if single_spaced(rest).startswith(answer):
            return len(context) - len(rest)
    return None


class QuestionAnswering(Task):
    """The task of finding the span of a context that answers a question.

    A row has the question, a tab and the context; and then the first answer's offset, and each answer.
    """

    roles = (QUESTION, CONTEXT, ANSWER, ANSWER_START)
    inputs = 2
    has_labels = True
    reads_one_file = True
    accepts = set()
    metrics = ("squad",)
    nouns = Nouns(row="question", example="window", input="question", answer="answer")
    defaults = {"train": {"loss": "span", "label_smoothing": 0}}

    class Settings(Section):
        """How contexts are divided into windows, and the limits on questions and answers, all in tokens."""

        overlap: Annotated[int, Field(ge=0)] = 128  # tokens that two windows share; half of one at most
        longest_question: Count = 64
        longest_answer: Count = 30

    @classmethod
    def check(cls, config: Config) -> None:
        if config.train.loss.name in set(LOSSES.built_in) - {"span"}:
            raise ValueError(f"task={config.task} needs train.loss=span")

    @classmethod
    def head(cls) -> Head:
        return SPAN

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """Return the question and context as one input, and the answers. Refuse an answer that is not at its offset."""
        question, context, answers, offsets = row
        both = f"{single_spaced(question)}\t{single_spaced(context)}"
        answer = alternatives(answers)[0]
        if not answer:
            return both, ""
        offset = alternatives(offsets)[0]
        start = _start_of(answer, context, offset)
        if start is None:
            raise UserError(f"{place}: the context does not have {answer[:60]!r} at its answer_start, {offset[:20]!r}")
        # The full stop stands for the answer, so that a space before it is counted.
        start_when_single_spaced = len(single_spaced(f"{context[:start]}.")) - 1
        return both, with_alternatives([str(start_when_single_spaced), *alternatives(answers)])

    def label_list(self, found: Counter[str]) -> list[str]:
        return LABELS

    def references(self, row: Row) -> Sequence[str]:
        return alternatives(row[1])[1:] or [""]

    def _windows(self, inputs: Sequence[str]) -> Iterator[_Window]:
        """Yield, for each input, the overlapping windows that cover its context. An empty context has none."""
        tokenizer = self.tokenizer
        settings = self.settings
        for row, (question, context) in enumerate(map(two_texts, inputs)):
            longest_question = min(settings.longest_question, self.room // 2)
            asked = [*tokenizer.encode([question])[0][:longest_question], *tokenizer.separator]
            ids, offsets = tokenizer.encode_with_offsets(context)
            if not ids:
                continue
            size = max(self.room - len(asked), 1)
            shared = min(settings.overlap, size // 2)
            first = len(self.frame.before) + len(asked)
            for at in range(0, max(len(ids) - shared, 1), size - shared):
                yield _Window(row, asked + ids[at : at + size], first, offsets[at : at + size])

    def _examples(self, windows: Sequence[_Window], answers: Sequence[tuple[int, int]]) -> Examples:
        """Return an example for each window. `answers` has the places there of its answer's first and last token."""

        def labelled(window: _Window, answer: tuple[int, int]) -> Labelled:
            first, last = answer
            every_token = [(0, at, at + 1) for at in range(len(window.ids) + self.frame.size)]
            return window.ids, [*every_token, (0, first, first + 1), (1, last, last + 1)]

        pairs = zip(windows, answers, strict=True)
        return Examples.from_labelled((labelled(window, answer) for window, answer in pairs), self.frame)

    def encode(self, rows: Sequence[Row]) -> Examples:
        """Return an example for each window of each row. A window that lacks the answer points at its first token."""
        windows = list(self._windows([source for source, _ in rows]))
        answers = []
        for window in windows:
            offset, text, *_ = alternatives(rows[window.row][1])
            start = int(offset)
            stop = int(offset) + len(text)
            within = [at for at, (a, b) in enumerate(window.offsets, window.first) if a < stop and b > start]
            is_whole = within and window.offsets[0][0] <= start and stop <= window.offsets[-1][1]
            answers.append((within[0], within[-1]) if is_whole else (0, 0))
        return self._examples(windows, answers)

    def for_scoring(self, rows: Sequence[Row]) -> Examples:
        return self.encode([row for row in rows if row[1]])

    def held_out_loss(self, output: "Output") -> "Tensor":
        from manyheads.model.losses.span import span_loss

        return span_loss(output)

    def _best_span(self, window: _Window, logits: np.ndarray) -> tuple[int, int, float]:
        """Return the first and last context token of a window's best answer, and the sum of their logits."""
        starts, ends = logits[window.first :][: len(window.offsets)].T
        distances = np.arange(len(ends)) - np.arange(len(starts))[:, None]
        is_allowed = (distances >= 0) & (distances < self.settings.longest_answer)
        sums = np.where(is_allowed, starts[:, None] + ends, -np.inf)
        first, last = divmod(int(sums.argmax()), len(ends))
        return first, last, sums.max()

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        """Return, for each line of a question and a context, the best span in any of the context's windows."""
        model.warn_of_unknown(lines, first_line)
        windows = list(self._windows(lines))
        examples = self._examples(windows, [(0, 0)] * len(windows))
        logits_by_window = np.split(model.logits(examples, decode), examples.target.starts[1:])
        best: dict[int, Prediction] = {}  # by row
        best_sums: dict[int, float] = {}
        for window, logits in zip(windows, logits_by_window, strict=False):
            first, last, logit_sum = self._best_span(window, logits)
            if logit_sum > best_sums.get(window.row, -np.inf):
                _, context = two_texts(lines[window.row])
                text = context[window.offsets[first][0] : window.offsets[last][1]].strip()
                log_normaliser = np.logaddexp.reduce(logits[:-2]).sum()
                best[window.row] = Prediction(text, float(logit_sum - log_normaliser))
                best_sums[window.row] = logit_sum
        return [best.get(row, BLANK) for row in range(len(lines))]
