"""Instruction tuning: answering a prompt or a conversation, with the loss on the answer alone."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from manyheads.config.corpora import Reading
from manyheads.config.schema import Config
from manyheads.data.corpora.columns import ColumnsUnclear, Role, Side
from manyheads.data.corpora.conversations import as_cell, messages_in
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import placed_rows
from manyheads.data.task_data import Nouns, in_range
from manyheads.errors import UserError
from manyheads.tasks.sequence_to_sequence import SequenceToSequence

PROMPT = Role("prompt", {"question", "source"}, "conversation")
COMPLETION = Role("completion", {"response", "answer", "target"}, "conversation", is_input=False)
MESSAGES = Role("messages", {"conversation", "conversations"}, "conversation")


class Instruction(SequenceToSequence):
    """The task of answering a prompt. A conversation gives a row for each of the assistant's messages."""

    roles = (PROMPT, COMPLETION)
    command = "generate"
    metrics = ("rouge",)
    accepts = {"data.prompt", "data.chat"}
    nouns = Nouns(row="prompt", example="answer", input="prompt", answer="answer")
    keeps_spacing = True
    splits_sentences = False
    has_like_lengths = False
    defaults = {
        "data": {"prompt": "{source}", "max_length": 1024},
        "train": {"best_by": "loss", "valid_beam": 0, "label_smoothing": 0},
        "decode": {"beam": 1, "max_extra_tokens": 256},
    }

    @classmethod
    def check(cls, config: Config) -> None:
        if not config.data.prompt:
            raise ValueError("task=instruction needs data.prompt, which by default is {source}")

    def read(self, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        """Yield the rows of each file, from its prompts and completions or else from its `messages`."""
        return in_range(chain.from_iterable(_rows(file, sides, reading, keep_all) for file in files), reading)

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """Return the prompt and the answer's text. Messages that come before the answer belong to the prompt."""
        prompt, completion = row[:2]
        answer = messages_in(completion)
        if not answer:
            return prompt, completion if completion.strip() else ""
        if answer[-1]["role"] != "assistant":
            raise UserError(f"{place}: an answer must end with a message of the assistant, not of {answer[-1]['role']}")
        history = messages_in(prompt) or [{"role": "user", "content": prompt}]
        is_whole = answer[0]["role"] != "assistant"  # as some sets of preferences have it
        return as_cell(answer[:-1] if is_whole else history + answer[:-1]), answer[-1]["content"]

    def sentences(self, source: str, target: str) -> Iterable[str]:
        return *(message["content"] for message in messages_in(source) or [{"content": source}]), target


def _rows(file: Input, sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
    """Return one file's rows. If it has neither kind of column, the error names a prompt and a completion."""
    try:
        rows = placed_rows(file, sides, reading, keep_all)
        return chain([next(rows)], rows)
    except StopIteration:
        return iter(())
    except ColumnsUnclear as unclear:
        if reading.columns or len(sides) != 2:
            raise
        return _turns(file, reading, unclear)


def _turns(file: Input, reading: Reading, unclear: ColumnsUnclear) -> Iterator[Placed]:
    """Yield a row for each of the assistant's messages in a file of conversations: all before it, and its text."""
    try:
        for place, (cell,) in placed_rows(file, [Side(MESSAGES)], reading):
            messages = messages_in(cell) or []
            turns = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
            if not turns:
                raise UserError(f"{place}: `messages` must be a list in which the role `assistant` answers")
            for number in turns:
                yield place, (as_cell(messages[:number]), messages[number]["content"])
    except ColumnsUnclear:
        raise unclear from None
