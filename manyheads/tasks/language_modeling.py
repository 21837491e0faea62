"""Language modelling: a decoder alone continues prompts, and is scored by how well it predicts text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING

import numpy as np

from manyheads.config.corpora import Reading
from manyheads.config.decode import DecodeConfig
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.columns import TEXT, Side
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import corpus_in, format_of
from manyheads.data.corpora.text import read_lines
from manyheads.data.examples import Examples, Sentences
from manyheads.data.manifest import HeldOut
from manyheads.data.task_data import Nouns, in_range
from manyheads.data.tokenizers.base import EOS
from manyheads.errors import UserError
from manyheads.tasks.base import Prediction, Scored, Task

if TYPE_CHECKING:  # reading a config imports its task, and should not bring in torch
    from manyheads.decoding.ensemble import Ensemble

PASSAGE_CHARACTERS = 1 << 16
# A row's second column: whether its document ends with it.
ENDS = "ends"
_GOES_ON = "goes on"


class LanguageModeling(Task):
    """The task of predicting each next token of a text, with a decoder alone.

    A row is a document, or a passage of a long one, and whether the document ends there.
    """

    roles = (TEXT,)
    stacks = ("decoder",)
    command = "generate"
    accepts = {"documents"}
    reads_one_file = True
    keeps_spacing = True
    scores = ("bits_per_byte", "perplexity")
    lower_is_better = ("bits_per_byte", "perplexity")
    nouns = Nouns(row="document", example="context", input="prompt", answer="continuation")
    defaults = {"train": {"best_by": "loss", "label_smoothing": 0}}

    def read(self, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        """Return a row for each row of a table, or for each passage of the documents in text files."""
        files = [member for file in files for member in _members_of(file, sides)]
        if tables := [file for file in files if format_of(file, sides, reading) != "text"]:
            if reading.documents or len(tables) < len(files):
                raise UserError(
                    f"each row of {tables[0]} is a document: give it an entry of its own, with no `documents`"
                )
            return ((place, (text, ENDS)) for place, (text,) in super().read(files, sides, reading, keep_all))
        if reading.documents == "ids":
            raise UserError(
                f"{files[0]} is plain text, which has no ids: `documents` may be files, paragraphs or lines"
            )
        lines = (
            (Place(file, f"line {number}"), (line,))
            for file in files
            for number, line in enumerate(read_lines(file, reading.encoding), 1)
        )
        documents = _documents(in_range(lines, reading), reading.documents or "files")
        return chain.from_iterable(map(_passages, documents))

    def checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        return row

    def encode(self, rows: Sequence[Row]) -> Examples:
        """Return the rows' text as contexts of up to `max_length` tokens.

        Documents run on, each with an end token, and are cut into contexts. None spans a break in the text.
        """
        lengths: list[int] = []
        tokens: list[int] = []
        start = 0
        for number, ids in enumerate(self.tokenizer.encode([text for text, _ in rows])):
            ending = rows[number][1]
            tokens += ids
            if ending == ENDS:
                tokens.append(EOS)
            if ending == _GOES_ON or number == len(rows) - 1:
                whole, rest = divmod(len(tokens) - start, self.max_length)
                lengths += [self.max_length] * whole
                if rest:
                    lengths.append(rest)
                start = len(tokens)
        return Examples.from_targets(Sentences(np.array(tokens, np.int32), np.array(lengths, np.int64)))

    def predict(
        self, model: "Ensemble", lines: Sequence[str], decode: DecodeConfig, first_line: int = 1
    ) -> list[Prediction]:
        from manyheads.decoding.prompts import continuations

        context = max(self.max_length - 1, 2)
        return [Prediction(text, score) for text, score in continuations(model, lines, context, decode, first_line)]

    def score(self, model: "Ensemble", held_out: HeldOut, decode: DecodeConfig, wanted: ScoreConfig) -> Scored:
        """Return the held-out text's bits per byte and perplexity, over contexts that do not overlap.

        The bytes are those that the tokens spell.
        """
        tokenizer = self.tokenizer
        examples = self.encode(held_out.rows)
        nats = -float(model.label_log_probabilities(examples, decode).sum(dtype=np.float64))
        size = sum(len(tokenizer.decode(ids).encode()) for ids in tokenizer.encode(held_out.sources))
        tokens = len(examples.labels)
        scores = {"bits_per_byte": nats / math.log(2) / size, "perplexity": math.exp(min(nats / tokens, 100))}
        signature = f"context:{self.max_length}|bytes:{size}|tokens:{tokens}|vocabulary:{len(tokenizer)}"
        return Scored([], scores | {"signature": signature, "sentences": len(held_out.rows)})


def _members_of(file: Input, sides: Sequence[Side]) -> Sequence[Input]:
    """Return the corpus files in an archive, or else the file itself."""
    members = corpus_in(file, sides) if file.is_archive else []
    return members or [file]


def _documents(lines: Iterable[Placed], unit: str) -> Iterator[Iterable[Placed]]:
    """Yield the lines of each document. `unit` says whether documents are files, paragraphs or lines."""
    for _, of_file in groupby(lines, lambda line: line[0].file):
        if unit == "files":
            yield of_file
            continue
        for has_text, paragraph in groupby(of_file, lambda line: bool(line[1][0].strip())):
            if not has_text:
                continue
            if unit == "paragraphs":
                yield paragraph
            else:
                for line in paragraph:
                    yield [line]


def _passages(document: Iterable[Placed]) -> Iterator[Placed]:
    """Yield a document's lines joined into rows of about `PASSAGE_CHARACTERS`, so that it is never held whole."""
    lines: list[str] = []
    size = 0
    for place, (line,) in document:
        if size >= PASSAGE_CHARACTERS:
            yield place, ("".join(lines), _GOES_ON)
            lines = []
            size = 0
        lines.append(f"{line}\n")
        size += len(line) + 1
    yield place, ("".join(lines), ENDS)
