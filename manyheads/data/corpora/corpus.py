"""A config's corpus entry as sentences."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from manyheads.config.corpora import (
    CorpusConfig,
    Download,
    OneFile,
    PairedFiles,
    Reading,
    Sampled,
    Synthetic,
    Translated,
    WithDocuments,
    file_names,
)
from manyheads.config.resolved import DataSpec
from manyheads.config.seams import code_of
from manyheads.data.corpora import preferences
from manyheads.data.corpora.columns import ColumnsUnclear, Role, Side
from manyheads.data.corpora.documents import Documents
from manyheads.data.corpora.identification import contradiction
from manyheads.data.corpora.inputs import Input, Place, Placed, Row, find_inputs, members_matching
from manyheads.data.corpora.references import check_references
from manyheads.data.corpora.rows import format_of, read_side_by_side
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.data.corpora.text import single_spaced
from manyheads.data.corpora.tokenised import RAW_TEXT_ADVICE, warn_if_tokenised
from manyheads.data.links import LINKS, checked_links, turned_round
from manyheads.data.manifest import HeldOut
from manyheads.data.task_data import TaskData, in_range, task_of
from manyheads.data.tokenizers.base import with_prefix
from manyheads.derived import DerivedFile
from manyheads.errors import UserError
from manyheads.files import remembered_digest, sha256_of_json
from manyheads.wording import shortened

_LARGEST_NUMBER = 3e38  # of fp32
# What a model may make of a corpus. Each is also the suffix of its file.
TRANSLATIONS = "tsv"  # on each line a text, a tab, and its translation
PAIRS = "pairs"  # on each line, as JSON, a source with its best and its worst sample
SCORES = "scores"  # the mean log-probability of each target's tokens, by the model of `data.clean.score`
REFERENCE = "reference"  # on each line the log-probabilities of a chosen and of a rejected text


@dataclass(frozen=True)
class Corpus:
    """One corpus of the config, which can read its rows from its files, check them and fingerprint them."""

    key: str  # in the config
    entry: CorpusConfig
    data: DataSpec
    is_for_training: bool = False

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """The languages of the source and the target, as the model sees them."""
        return self.data.languages_of(self.entry)

    @property
    def languages_as_read(self) -> tuple[str | None, ...]:
        """The languages in the order of the files, which is the other way round if `direction` is `reverse`."""
        return self.languages[::-1] if self.entry.direction == "reverse" else self.languages

    @property
    def tags(self) -> list[str]:
        return self.data.tags_of(self.entry)

    @cached_property
    def prefix(self) -> str:
        """The text that goes before each source sentence: `data.prefix`, and then the corpus's tags."""
        return single_spaced(" ".join([self.data.prefix or "", *self.tags]))

    def missing_files(self) -> list[Path]:
        """Return the entry's local paths and patterns that match no file."""
        return [file for file in self.entry.files if isinstance(file, Path) and not find_inputs(file)]

    def check_files_are_there(self) -> None:
        """Refuse the corpus if one of its local files is missing."""
        if missing := self.missing_files():
            raise UserError(f"{self.key}: there is no file {missing[0]}")

    @property
    def file_names(self) -> list[str]:
        return file_names(self.entry)

    def check_languages(self, rows: Sequence[Row]) -> None:
        """Refuse a corpus whose first rows show that it is not between the languages that the config gives it."""
        source, target = self.languages_as_read
        is_written_here = isinstance(self.entry, Synthetic | Translated | Sampled)
        if not (self.data.check_languages and self.task.target_is_text and source and target) or is_written_here:
            return
        names = self.file_names if isinstance(self.entry, PairedFiles) else []
        as_read = [row[:2][::-1] for row in rows] if self.entry.direction == "reverse" else rows
        if problem := contradiction(as_read, (source, target), names):
            advice = "Swap `source` and `target`" if names else "Set `columns`, such as [2, 1]"
            raise UserError(
                f"{self.key} should run from {source} to {target}, but {problem}. {advice}, or give this corpus "
                "its own source_lang and target_lang. If it is meant, set data.check_languages=false"
            )

    def inputs(self) -> list[list[Input]]:
        """Return, for each file of the entry, what it matches on this machine, downloaded if need be."""
        self.check_files_are_there()
        return [_downloaded(file) if isinstance(file, Download) else find_inputs(file) for file in self.entry.files]

    def size(self) -> int:
        """Return the size of the corpus's files on disk, in bytes."""
        return sum(path.stat().st_size for path in {file.path for files in self.inputs() for file in files})

    @cached_property
    def task(self) -> TaskData:
        return task_of(self.data)

    def rows(
        self, keep_all: bool = False, labels: Sequence[str] | None = None, share: slice = slice(None)
    ) -> Iterator[Row]:
        """Yield each row's source, without the prefix, and its target. `labels` are those allowed.

        Any further references follow them; or in a training corpus, the task's `training_columns` or the links.
        In a corpus of preferences, the rejected text does.
        """
        rows = self.rows_as_read(keep_all, labels, share)
        if self.entry.direction != "reverse":
            return rows
        if self.has_links:
            return ((target, source, turned_round(links)) for source, target, links in rows)
        return ((row[1], row[0], *row[len(row) - len(self._number_columns) :]) for row in rows)

    def rows_as_read(
        self, keep_all: bool = False, labels: Sequence[str] | None = None, share: slice = slice(None)
    ) -> Iterator[Row]:
        """Yield the checked rows with their sides in the order of the files, whatever the corpus's `direction`.

        `share` picks every nth row, for one of several readers. With `keep_all`, a file's blank and incomplete rows are
        not passed over.
        """
        entry = self.entry
        if isinstance(entry, Synthetic):
            return iter(synthetic_corpus()[entry.synthetic][share])
        if isinstance(entry, Translated):
            step = 1 if entry.source else -1  # the file has the given text first, whichever side that is
            rows_made = (tuple(line.split("\t"))[::step] for line in _lines(self.file_of(TRANSLATIONS)))
            return islice(rows_made, share.start, None, share.step)
        if isinstance(entry, Sampled):
            return (
                tuple(json.loads(line)) for line in islice(_lines(self.file_of(PAIRS)), share.start, None, share.step)
            )
        rows = self._placed_rows(entry, self._sides(entry), keep_all)
        known = labels or self.data.labels
        allowed = frozenset(known) if known else None
        return (self._checked(place, row, allowed) for place, row in islice(rows, share.start, None, share.step))

    def _placed_rows(self, entry: WithDocuments, sides: Sequence[Side], keep_all: bool = False) -> Iterator[Placed]:
        """Yield the rows of the corpus's own files, unchecked, as `entry` says to read them."""
        if isinstance(entry, PairedFiles):
            return in_range(read_side_by_side(self.inputs()[: len(sides)], sides, entry), entry)
        return self.task.read(self.inputs()[0], sides, entry, keep_all)

    def _sides(self, entry: WithDocuments) -> list[Side]:
        """Return the columns that are read from the corpus's own files."""
        if isinstance(entry, Translated):
            number = 0 if entry.source else 1
            column = entry.columns[0] if entry.columns else None
            return [Side(self.task.columns()[number], self.languages_as_read[number], column)]
        return self._preference_sides or self._plain_sides(entry)

    @cached_property
    def documents(self) -> Documents | None:
        """The finder of its documents, if it has any. Under `data.context`, ids in its files need no naming."""
        entry = self.entry
        if not (isinstance(entry, WithDocuments) and "data.context" in self.data.task.cls.accepts):
            return None
        if not (entry.names_documents or (self.data.context and not entry.documents)):
            return None
        files = self.inputs()
        id_files = files.pop() if entry.document_ids else []
        read = partial(self._placed_rows, entry.model_copy(update={"rows": None}))
        documents = Documents(self.key, entry, files, id_files, self._sides(entry), read)
        return documents if entry.names_documents or documents.has_own_ids else None

    @cached_property
    def _number_columns(self) -> tuple[str, ...]:
        """The names of the columns of numbers that follow the target. Only a training corpus has them."""
        return self.task.training_columns if self.is_for_training else ()

    @property
    def has_links(self) -> bool:
        """Whether each row ends in the links of its word alignment."""
        return isinstance(self.entry, PairedFiles) and self.entry.alignments is not None

    @property
    def has_rejected(self) -> bool:
        """Whether it is a table of preferences, whose rows end in a rejected text."""
        return self._preference_sides is not None

    @cached_property
    def _preference_sides(self) -> list[Side] | None:
        """The columns of the source, the chosen text and the rejected one, if it is a table of preferences."""
        entry = self.entry
        if not (isinstance(entry, OneFile) and self.task.target_is_text and len(self.task.roles) > 1):
            return None
        plain = self._plain_sides(entry)
        files = self.inputs()[0]

        def has(sides: list[Side]) -> bool:
            if not files[0].path.is_file() or format_of(files[0], plain, entry) not in preferences.FORMATS:
                return False
            try:
                next(self.task.read(files, sides, entry.model_copy(update={"rows": None}), False), None)
            except ColumnsUnclear:
                return False
            return True

        return preferences.preference_sides(plain, entry.rejected, has, self.data.has_preferences, self.is_for_training)

    def _plain_sides(self, entry: WithDocuments) -> list[Side]:
        """Return the task's columns, and then any further references or columns of numbers."""
        roles = self.task.columns()
        if self.has_links:
            roles.append(Role(LINKS, {"alignment", "alignments"}, is_input=False))
        elif self.task.target_is_text and not self._number_columns:
            roles += [roles[-1]] * (len(entry.columns or entry.text_files) - len(roles))
        sides = [Side(role, self.languages_as_read[min(number, 1)]) for number, role in enumerate(roles)]
        sides += [Side(Role(name, is_input=False)) for name in self._number_columns]
        names = chain(entry.columns or (), repeat(None))
        return [side._replace(column=name) for side, name in zip(sides, names, strict=False)]

    def _checked(self, place: Place, row: Row, labels: frozenset[str] | None) -> Row:
        """Return a row as the task keeps it, with any columns of numbers checked and put after its target."""
        if self.has_links:
            source, target = self.task.checked(place, row[:2], labels)
            return source, target, checked_links(place, source, target, row[2])
        if self.has_rejected:
            source, chosen = self.task.checked(place, row[:2], labels)
            its_source, rejected = self.task.checked(place, (row[0], row[2]), labels)
            return source, chosen, rejected if its_source == source else ""  # a conversation may have parted earlier
        if not self._number_columns:
            return self.task.checked(place, row, labels)
        first_number = len(row) - len(self._number_columns)
        source, target, *_ = self.task.checked(place, row[:first_number], labels)
        if not (source and target):  # it will be left out, so it needs no numbers
            return source, target, *row[first_number:]
        cells = zip(self._number_columns, row[first_number:], strict=True)
        return source, target, *(_number(place, name, cell) for name, cell in cells)

    def texts_to_translate(self) -> Iterator[str]:
        """Yield the texts of the one side that a corpus with `translated_by` has, for the model to translate."""
        entry = self.entry
        assert isinstance(entry, Translated)
        return (single_spaced(text) for _, (text,) in self._placed_rows(entry, self._sides(entry)))

    @property
    def given(self) -> "Corpus":
        """The sources and the references of a corpus with `sampled_by`."""
        assert isinstance(self.entry, Sampled)
        return Corpus(self.key, self.entry.given, self.data)

    @property
    def models(self) -> dict[str, Path]:
        """The configs or the models that work on this corpus, in turn, by what each makes of it."""
        models = {}
        if isinstance(self.entry, Translated):
            models[TRANSLATIONS] = self.entry.translated_by
        elif isinstance(self.entry, Sampled):
            models[PAIRS] = self.entry.sampled_by
        elif self.data.clean.score:
            models[SCORES] = self.data.clean.score.by
        if self.data.reference:
            models[REFERENCE] = self.data.reference
        return models

    def key_of(self, work: str) -> str:
        """Return the name under which a manifest records the model that has done this work."""
        return f"{self.key} {work}" if work == REFERENCE else self.key

    def file_of(self, work: str) -> DerivedFile:
        """Return the file for a model's work on this corpus, named by a hash of its text, reading and model."""
        reading = {key: value for key, value in self.settings.items() if key not in ("weight", "tag", "direction")}
        made_from: list[object] = [self.fingerprint(), reading, self.languages_as_read, str(self.models[work])]
        if work == REFERENCE:  # which reads the texts as this run does
            data = self.data
            made_from += [self.prefix, data.task.model_dump(), data.prompt, data.chat, str(self.models.get(PAIRS))]
        return DerivedFile(self.data.from_models / f"{sha256_of_json(made_from)[:16]}.{work}")

    def scores(self, share: slice) -> Iterator[float]:
        """Yield the score of each row in this share, by the model of `data.clean.score`."""
        return map(float, islice(_lines(self.file_of(SCORES)), share.start, None, share.step))

    def reference(self, share: slice) -> Iterator[list[str]]:
        """Yield the reference model's log-probabilities of each row's two texts, for the rows in this share."""
        return map(str.split, islice(_lines(self.file_of(REFERENCE)), share.start, None, share.step))

    def held_out(self, labels: Sequence[str] | None = None) -> HeldOut:
        """Return the whole corpus as a validation or test set, which is small enough to hold and is never filtered.

        Refuse one that is empty or runs the wrong way, and warn of text that would make its scores mislead.
        """
        rows = [(with_prefix(self.prefix, source), *rest) for source, *rest in self.rows(labels=labels)]
        rejected = [row[2] for row in rows] if self.has_rejected and self.entry.direction != "reverse" else []
        rows = [row[:2] for row in rows] if self.has_rejected else rows
        if not any(all(map(str.strip, row[:2])) for row in rows):
            raise UserError(f"{self.key} has no sentences")
        self.check_languages(rows)
        if self.task.target_is_text:
            sources, *references = zip(*rows, strict=True)
            warn_if_tokenised(sources, f"The source of {self.key}", RAW_TEXT_ADVICE)
            check_references({f"Reference {n} of {self.key}": lines for n, lines in enumerate(references, 1)})
        return HeldOut(
            rows=rows,
            rejected=rejected,
            documents=list(self.documents.numbers()) if self.documents else [],
            source_lang=self.languages[0] or "",
            target_lang=self.languages[1] or "",
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The entry's settings that differ from their defaults, leaving out where its files are."""
        keys = {*Reading.model_fields, *Synthetic.model_fields, "decode", "rejected", "samples", "ranked_by"}
        keys.add("document_column")
        settings = self.entry.model_dump(mode="json", include=keys, exclude_defaults=True)
        codes = [code_of(reward.name) for reward in getattr(self.entry, "ranked_by", ())]
        return settings | {"code": sha256_of_json(codes)} if any(codes) else settings

    def fingerprint(self) -> str:
        """Return a hash of the corpus, which changes with the files' content and not with their place."""
        if isinstance(self.entry, Synthetic):
            return sha256_of_json(synthetic_corpus()[self.entry.synthetic])
        return sha256_of_json([_content_of(file) for file in self.entry.files])

    def file_fingerprints(self) -> list[str | None]:
        """Return a hash of the content of each of its files, or None for one that is not there."""
        missing = self.missing_files()
        return [None if file in missing else sha256_of_json(_content_of(file)) for file in self.entry.files]


def _number(place: Place, name: str, cell: str) -> str:
    """Return a cell that must be a finite number, as Python writes it."""
    with suppress(ValueError):
        if abs(float(cell)) <= _LARGEST_NUMBER:
            return repr(float(cell))
    raise UserError(f"{place}: {name} must be a number such as 0.5, and not {shortened(cell)!r}")


def _content_of(file: Path | Download) -> list:
    """Return what identifies a file's content: the checksum and the archive member of each thing that it matches."""
    if isinstance(file, Download):
        return [file.checksum, file.member]
    return [[remembered_digest(match.path, "sha256"), match.member] for match in find_inputs(file)]


def _lines(made: DerivedFile) -> Iterator[str]:
    """Yield the lines of a file that a model has made, after checking the file."""
    made.checked()
    with made.path.open(encoding="utf-8", newline="\n") as file:
        yield from (line.removesuffix("\n") for line in file)


def _downloaded(file: Download) -> list[Input]:
    """Download a file unless it is in the cache, and return it, or the members of it that are asked for."""
    from manyheads.data.corpora.download import fetch  # here, since `translate` would otherwise import requests

    return members_matching(fetch(file), file.member) if file.member else [Input(fetch(file))]


def training_corpora(data: DataSpec) -> list[Corpus]:
    """Return a corpus for each entry of `data.train`."""
    return [
        Corpus(f"data.train.{number}", entry, data, is_for_training=True) for number, entry in enumerate(data.train)
    ]


def validation_corpora(data: DataSpec) -> list[Corpus]:
    """Return a corpus for each entry of `data.valid`. There are none if that is a count of pairs to hold out."""
    has_several = isinstance(data.valid, list)
    return [
        Corpus(f"data.valid.{number}" if has_several else "data.valid", entry, data)
        for number, entry in enumerate(data.validation_sets)
    ]


def evaluation_corpora(data: DataSpec) -> dict[str, Corpus]:
    """Return a corpus for each test set of `data.test`, by its name."""
    return {name: Corpus(f"data.test.{name}", entry, data) for name, entry in data.test.items()}
