"""Which rows of a corpus belong together. A document is a run of neighbouring rows with one id."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby

from manyheads.config.corpora import WithDocuments
from manyheads.data.corpora.columns import ColumnsUnclear, Role, Side
from manyheads.data.corpora.inputs import Input, Placed
from manyheads.data.corpora.preferences import FORMATS as WITH_HEADINGS
from manyheads.data.corpora.rows import format_of, matched_up, placed_rows
from manyheads.data.corpora.text import read_lines
from manyheads.data.task_data import in_range
from manyheads.errors import UserError

_ID = Role("document_id", {"document", "doc", "doc_id", "docid", "doc-id", "document-id"}, is_input=False)
_WITH_OWN_IDS = ("wmt-xml", "sgml", "iwslt-tags")
_WITH_BLANK_LINES = ("text", "tsv", "csv", "webdataset")  # the last stands for an archive, which may hold the others


@dataclass(frozen=True)
class Documents:
    """The finder of a corpus's documents. It reads the files by itself, so that reading rows need not know of it."""

    key: str  # of the corpus, in the config
    entry: WithDocuments
    files: Sequence[Sequence[Input]]  # for each of the entry's keys of text, what it matches
    id_files: Sequence[Input]  # what `document_ids` matches
    sides: Sequence[Side]
    read: Callable[[Sequence[Side]], Iterator[Placed]]  # gives all the corpus's rows, whatever its range of `rows`

    @property
    def has_lines(self) -> bool:
        """Whether its rows are the lines of a text, and not the records of a table or the like."""
        return self._format in ("text", "srt", "vtt")

    @property
    def has_own_ids(self) -> bool:
        """Whether the files say by themselves where documents begin: by their markup, or by a column's heading."""
        return self._format in _WITH_OWN_IDS or self._has_column_of_ids

    def numbers(self) -> Iterator[int]:
        """Yield the number of each row's document, counted from 0."""
        return numbered(document for _, document in in_range(enumerate(self._ids()), self.entry))

    @cached_property
    def _format(self) -> str:
        return format_of(self.files[0][0], self.sides[:1] if len(self.files) > 1 else self.sides, self.entry)

    @cached_property
    def _has_column_of_ids(self) -> bool:
        if len(self.files) > 1 or self._format not in WITH_HEADINGS:
            return False
        try:
            next(self.read([*self.sides, Side(_ID)]), None)
        except ColumnsUnclear:
            return False
        return True

    def _ids(self) -> Iterator[Hashable]:
        """Yield an id for each row. None stands for a row that is a document by itself."""
        entry = self.entry
        if entry.document_ids:
            return self._ids_in_files()
        if entry.documents == "files":
            return (place.file for place, _ in self.read(self.sides))
        if entry.documents == "paragraphs":
            return self._paragraphs()
        if entry.document_column or self._has_column_of_ids:
            return self._ids_in_column()
        if self._format in _WITH_OWN_IDS:
            firsts = [group[0] for group in matched_up(self.files, self.sides)]
            marked = chain.from_iterable(placed_rows(file, self.sides[:1], entry, True) for file in firsts)
            return ((place.file, place.document) for place, _ in (marked if self.files[1:] else self.read(self.sides)))
        advice = "Give a file of `document_ids`, or set `documents: files` for a document in each file"
        if self._format in WITH_HEADINGS:
            advice = "Name their column as `document_column`"
        raise UserError(f"{self.key}: {self.files[0][0]} has no ids of documents. {advice}")

    def _ids_in_column(self) -> Iterator[Hashable]:
        if len(self.files) > 1 or self._format not in WITH_HEADINGS:
            raise UserError(f"{self.key}: `document_column` is for one table. Give a file of `document_ids`")
        next(self.read(self.sides), None)  # so that a fault of the other columns is named as such
        try:
            for place, row in self.read([*self.sides, Side(_ID, column=self.entry.document_column)]):
                yield (place.file, row[-1].strip()) if row[-1].strip() else None
        except ColumnsUnclear as error:
            raise UserError(
                f"{self.key}: `document_column` must name one column beside those of the text. {error.problem}"
            ) from None

    def _paragraphs(self) -> Iterator[Hashable]:
        if self._format not in _WITH_BLANK_LINES:
            raise UserError(f"{self.key}: `documents: paragraphs` is for plain text and tables, not {self._format}")
        for place, row in self.read(self.sides):
            yield (place.file, place.document) if any(map(str.strip, row)) else None

    def _ids_in_files(self) -> Iterator[Hashable]:
        """Yield the line of `document_ids` for each row. Either may end in more blanks than the other."""
        ids = chain.from_iterable(ids_in(file, self.entry.encoding) for file in self.id_files)
        rule = f"{self.key}: {self.id_files[0]} must have a line for each row"
        count = 0
        for place, row in self.read(self.sides):
            document = next(ids, "")
            if document == "" and any(map(str.strip, row)):
                raise UserError(f"{rule}, and has none for {place}")
            count += 1
            yield document or None
        if any(ids):
            raise UserError(f"{rule}, and has more than these {count:,}")


def ids_in(file: Input, encoding: str | None) -> Iterator[Hashable]:
    """Yield each line of a file of documents' ids, whole, or None for a blank one."""
    return ((file, line.strip()) if line.strip() else None for line in read_lines(file, encoding))


def numbered(ids: Iterable[Hashable]) -> Iterator[int]:
    """Yield a number for each id, which rises wherever the id changes. Each None gets a number of its own."""
    distinct = (object() if document is None else document for document in ids)
    for number, (_, run) in enumerate(groupby(distinct)):
        for _ in run:
            yield number
