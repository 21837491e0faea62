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
from manyheads.data.examples import Examples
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
    row: int
    ids: list[int]  # the question's, and then some of the context's
    first: int  # the place of those in the example
    offsets: list[tuple[int, int]]  # and their characters in the context


def _start_of(answer: str, context: str, offset: str) -> int | None:
    """pandas writes 4 as 4.0. An offset may count carriage returns that were dropped in reading."""
    if not re.fullmatch(r"\d{1,9}(\.0)?", offset):
        return None
    given = int(float(offset))
    rests = (context[at:].lstrip() for at in range(given, max(given - context.count("\n"), 0) - 1, -1))
    return next((len(context) - len(rest) for rest in rests if single_spaced(rest).startswith(answer)), None)


class QuestionAnswering(Task):
    """A row has the question, a tab and the context; and then the first answer's offset, and each answer."""

    roles = (QUESTION, CONTEXT, ANSWER, ANSWER_START)
    inputs = 2
    has_labels = True
    reads_one_file = True
    accepts = set()
    metrics = ("squad",)
    nouns = Nouns(row="question", example="window", input="question", answer="answer")
    defaults = {"train": {"loss": "span", "label_smoothing": 0}}

    class Settings(Section):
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
        question, context, answers, offsets = row
        both, answer = f"{single_spaced(question)}\t{single_spaced(context)}", alternatives(answers)[0]
        if not answer:
            return both, ""
        if (start := _start_of(answer, context, offset := alternatives(offsets)[0])) is None:
            raise UserError(f"{place}: the context does not have {answer[:60]!r} at its answer_start, {offset[:20]!r}")
        return both, with_alternatives([str(len(single_spaced(f"{context[:start]}.")) - 1), *alternatives(answers)])

    def label_list(self, found: Counter[str]) -> list[str]:
        return LABELS

    def references(self, row: Row) -> Sequence[str]:
        return alternatives(row[1])[1:] or [""]

    def _windows(self, inputs: Sequence[str]) -> Iterator[_Window]:
        tokenizer, settings = self.tokenizer, self.settings
        for row, (question, context) in enumerate(map(two_texts, inputs)):
            asked = [
                *tokenizer.encode([question])[0][: min(settings.longest_question, self.room // 2)],
                *tokenizer.separator,
            ]
            (ids, offsets), size = tokenizer.encode_with_offsets(context), max(self.room - len(asked), 1)
            shared = min(settings.overlap, size // 2)
            for at in range(0, max(len(ids) - shared, bool(ids)), size - shared):
                yield _Window(
                    row, asked + ids[at : at + size], len(self.frame.before) + len(asked), offsets[at : at + size]
                )

    def _examples(self, windows: Sequence[_Window], answers: Sequence[tuple[int, int]]) -> Examples:
        def spans(length: int, answer: tuple[int, int]) -> list[tuple[int, int, int]]:
            return [(label, at, at + 1) for label, at in (*((0, at) for at in range(length)), *enumerate(answer))]

        pairs = zip(windows, answers, strict=True)
        return Examples.from_labelled(((w.ids, spans(len(w.ids) + self.frame.size, a)) for w, a in pairs), self.frame)

    def encode(self, rows: Sequence[Row]) -> Examples:
        """A window that lacks the answer points at its first token."""
        windows, answers = list(self._windows([source for source, _ in rows])), []
        for window in windows:
            offset, text, *_ = alternatives(rows[window.row][1])
            start, stop = int(offset), int(offset) + len(text)
            within = [at for at, (a, b) in enumerate(window.offsets, window.first) if a < stop and b > start]
            is_whole = within and window.offsets[0][0] <= start and stop <= window.offsets[-1][1]
            answers.append((within[0], within[-1]) if is_whole else (0, 0))
        return self._examples(windows, answers)

    def for_scoring(self, rows: Sequence[Row]) -> Examples:
        return self.encode([row for row in rows if row[1]])

    def held_out_loss(self, output: "Output") -> "Tensor":
        from manyheads.model.losses.span import span_loss

        return span_loss(output)

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        model.warn_of_unknown(lines, first_line)
        windows = list(self._windows(lines))
        examples = self._examples(windows, [(0, 0)] * len(windows))
        best: dict[int, tuple[float, Prediction]] = {}
        for window, logits in zip(
            windows, np.split(model.logits(examples, decode), examples.target.starts[1:]), strict=False
        ):
            starts, ends = logits[window.first :][: len(window.offsets)].T
            length = np.arange(len(ends)) - np.arange(len(starts))[:, None]
            sums = np.where((length >= 0) & (length < self.settings.longest_answer), starts[:, None] + ends, -np.inf)
            first, last = divmod(int(sums.argmax()), len(ends))
            if sums.max() > best.get(window.row, (-np.inf,))[0]:
                text = two_texts(lines[window.row])[1][window.offsets[first][0] : window.offsets[last][1]].strip()
                best[window.row] = (
                    sums.max(),
                    Prediction(text, float(sums.max() - np.logaddexp.reduce(logits[:-2]).sum())),
                )
        return [best[row][1] if row in best else BLANK for row in range(len(lines))]
