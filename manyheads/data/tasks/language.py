"""Tasks that need only text: to predict the next token, or hidden ones."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby

import numpy as np

from manyheads.config.corpora import Reading
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.rows import corpus_in, format_of
from manyheads.data.corpora.text import read_lines
from manyheads.data.examples import Examples, Sentences, positions
from manyheads.data.loader.subword_dropout import SubwordDropout
from manyheads.data.tasks.base import Task, in_range
from manyheads.data.tokenizers.sentence_piece import EOS, PAD
from manyheads.errors import UserError

MASK = PAD  # tokens are packed, so nothing else uses it
PASSAGE_CHARACTERS = 1 << 16
_ENDS, _GOES_ON = "ends", "goes on"


class LanguageModeling(Task):
    """A row is a document, or a passage of a long one, and whether the document ends there."""

    roles = ("text",)
    keeps_spacing = True
    unit = "context"

    @classmethod
    def read(cls, files: Sequence[Input], sides: Sequence[Side], reading: Reading, keep_all: bool) -> Iterator[Placed]:
        files = [member for file in files for member in (corpus_in(file, sides) if file.is_archive else []) or [file]]
        if tables := [file for file in files if format_of(file, sides, reading) != "text"]:
            if reading.documents or len(tables) < len(files):
                raise UserError(
                    f"each row of {tables[0]} is a document: give it an entry of its own, with no `documents`"
                )
            return ((place, (text, _ENDS)) for place, (text,) in super().read(files, sides, reading, keep_all))
        lines = (
            (Place(file, f"line {number}"), (line,))
            for file in files
            for number, line in enumerate(read_lines(file, reading.encoding), 1)
        )
        documents = _documents(in_range(lines, reading), reading.documents or "files")
        return chain.from_iterable(map(_passages, documents))

    @classmethod
    def checked(cls, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        return row

    def encode(self, rows: Sequence[Row]) -> Examples:
        """Documents run on, each with an end token, and are cut into contexts. None spans a break in the text."""
        lengths: list[int] = []
        tokens: list[int] = []
        start = 0
        for number, ids in enumerate(self.tokenizer.encode([text for text, _ in rows])):
            tokens += ids + [EOS] * (rows[number][1] == _ENDS)
            if rows[number][1] == _GOES_ON or number == len(rows) - 1:
                whole, rest = divmod(len(tokens) - start, self.max_length)
                lengths += [self.max_length] * whole + [rest] * (rest > 0)
                start = len(tokens)
        return Examples.from_targets(Sentences(np.array(tokens, np.int32), np.array(lengths, np.int64)))


def _documents(lines: Iterable[Placed], unit: str) -> Iterator[Iterable[Placed]]:
    for _, of_file in groupby(lines, lambda line: line[0].file):
        if unit == "files":
            yield of_file
            continue
        for has_text, paragraph in groupby(of_file, lambda line: bool(line[1][0].strip())):
            if has_text:
                yield from [paragraph] if unit == "paragraphs" else ([line] for line in paragraph)


def _passages(document: Iterable[Placed]) -> Iterator[Placed]:
    """So that no document is ever held whole."""
    lines: list[str] = []
    size = 0
    for place, (line,) in document:
        if size >= PASSAGE_CHARACTERS:
            yield place, ("".join(lines), _GOES_ON)
            lines, size = [], 0
        lines.append(f"{line}\n")
        size += len(line) + 1
    yield place, ("".join(lines), _ENDS)


class MaskedLanguageModeling(Task):
    """Examples are stored whole, and masked anew in each epoch."""

    roles = ("text",)
    always_varies = True

    def encode(self, rows: Sequence[Row]) -> Examples:
        room = self.max_length - 1
        texts = self.tokenizer.encode([row[0] for row in rows])
        return Examples.from_labelled((ids[at : at + room], []) for ids in texts for at in range(0, len(ids), room))

    def varied(
        self, examples: Examples, rng: np.random.Generator, dropout: SubwordDropout | None, mask_rate: float
    ) -> Examples:
        """As BERT: of the chosen tokens 80% are masked, 10% replaced and 10% left. Each example has one at least."""
        source = super().varied(examples, rng, dropout, mask_rate).source
        places, owners = positions(source.lengths), np.repeat(np.arange(len(examples)), source.lengths)
        draws = np.where(places == source.lengths[owners] - 1, 2, rng.random(len(places)))  # never the end token
        chosen = np.flatnonzero(draws <= np.maximum(np.minimum.reduceat(draws, source.starts), mask_rate)[owners])
        tokens, fates = source.tokens.astype(np.int32), rng.random(len(chosen))
        spans = np.stack([tokens[chosen], places[chosen], places[chosen] + 1], axis=1)
        others = np.where(fates < 0.9, rng.choice(self._ordinary, len(chosen)), tokens[chosen])
        tokens[chosen] = np.where(fates < 0.8, MASK, others)
        counts = np.bincount(owners[chosen], minlength=len(examples))
        return Examples(Sentences(tokens, source.lengths), Sentences(spans, counts))

    @cached_property
    def _ordinary(self) -> np.ndarray:
        return np.array(self.tokenizer.ordinary_ids)
