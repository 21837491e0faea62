"""Instruction tuning: answering a prompt or a conversation, with the loss on the answer alone."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from manyheads.config.corpora import Reading
from manyheads.config.schema import Config
from manyheads.data.corpora.columns import ColumnsUnclear, Role, Side
from manyheads.data.corpora.conversations import as_cell, messages_in, of_table_cell
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import format_of, placed_rows
from manyheads.data.task_data import Nouns, in_range
from manyheads.errors import UserError
from manyheads.tasks.sequence_to_sequence import SequenceToSequence

PROMPT = Role("prompt", (), "conversation")
COMPLETION = Role("completion", {"response"}, "conversation", is_input=False)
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
    answers_recur = True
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
        *earlier, last = answer
        history = messages_in(prompt) or ([{"role": "user", "content": prompt}] if prompt else [])
        has_its_prompt = all(message in earlier for message in history)  # as in some sets of preferences
        messages = earlier if has_its_prompt else history + earlier
        return as_cell(messages) if messages else "", last["content"]

    def sentences(self, source: str, target: str) -> Iterable[str]:
        return *(message["content"] for message in messages_in(source) or [{"content": source}]), target


def _rows(file: Input, sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
    """Return one file's rows. If it has no kind of column that serves, the error names those that were asked for."""
    try:
        return _begun(_cells(file, sides, reading, keep_all))
    except ColumnsUnclear:
        if reading.columns:
            raise
        with suppress(ColumnsUnclear):
            if len(sides) == 2:
                return _begun(_turns(_cells(file, [Side(MESSAGES)], reading, keep_all)))
            # Preferences between two whole conversations need no prompt.
            return _begun((place, ("", *row)) for place, row in _cells(file, sides[1:], reading, keep_all))
        raise


def _begun(rows: Iterator[Placed]) -> Iterator[Placed]:
    """Return the rows with the first one read, so that a file which lacks their columns has been refused."""
    return chain(list(islice(rows, 1)), rows)


def _cells(file: Input, sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
    """Return a file's rows. A table can hold a list of messages only as its text, which is read here."""
    rows = placed_rows(file, sides, reading, keep_all)
    if format_of(file, sides, reading) not in ("csv", "tsv"):
        return rows
    return ((place, tuple(of_table_cell(cell, str(place)) for cell in row)) for place, row in rows)


def _turns(conversations: Iterator[Placed]) -> Iterator[Placed]:
    """Yield a row for each of the assistant's messages: all before it, and its text. With none, it is a blank."""
    for place, (cell,) in conversations:
        messages = messages_in(cell) or []
        if cell.strip() and not messages:
            raise UserError(f"{place}: `messages` must be a list of messages, and not a text")
        turns = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
        for number in turns:
            yield place, (as_cell(messages[:number]), messages[number]["content"])
        if not turns:
            yield place, (cell, "")
