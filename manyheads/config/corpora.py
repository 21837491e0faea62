"""The config's entries for corpora: where the text is, and how to read it."""

import codecs
import posixpath
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from manyheads.config import limits
from manyheads.config.choice import RewardChoice, Rewarded
from manyheads.config.policy import keys_with, setting
from manyheads.config.section import AbsolutePath, Count, Section, with_quoted_credentials

Format = Literal[
    "text",
    "tsv",
    "csv",
    "jsonl",
    "squad",
    "json",
    "parquet",
    "tmx",
    "xliff",
    "po",
    "srt",
    "vtt",
    "sgml",
    "wmt-xml",
    "iwslt-tags",
    "webdataset",
    "conll",
    "trees",
]


class Download(Section):
    """A file to fetch into the cache, with the checksum that it must have."""

    url: Annotated[str, Field(pattern=r"^https?://"), AfterValidator(with_quoted_credentials)] = setting(
        ..., "The address to download the file from.", is_secret=True
    )
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    md5: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None  # for files published with no other sum
    name: Annotated[str, Field(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$")]  # its place in the cache
    member: str | None = None

    @property
    def checksum(self) -> tuple[str, str]:
        """The algorithm and the digest."""
        return ("sha256", self.sha256) if self.sha256 else ("md5", self.md5 or "")

    @model_validator(mode="after")
    def _can_be_checked(self) -> Self:
        if not (self.sha256 or self.md5):
            raise ValueError(f"the download {self.url} needs its sha256")
        return self


def _file_kind(value: Any) -> str:
    """Return whether a file is given as a path or as a download."""
    return "<download>" if isinstance(value, dict | Download) else "<path>"


File = Annotated[
    Annotated[AbsolutePath, Tag("<path>")] | Annotated[Download, Tag("<download>")], Discriminator(_file_kind)
]


def _text_codec(name: str) -> str:
    """Return Python's own name for a text encoding, or refuse one that it does not know."""
    try:
        b"\0\0\0\0".decode(name, "ignore")
    except (LookupError, UnicodeError):
        raise ValueError(f"encoding={name} is not a known one, such as utf-8, latin-1, cp1252 or gb18030") from None
    return codecs.lookup(name).name


class Reading(Section):
    """How to read a corpus's files. What is left out is worked out from the file."""

    format: Format | None = None
    encoding: Annotated[str, AfterValidator(_text_codec)] | None = None
    columns: Annotated[list[Annotated[str, BeforeValidator(str)]], Field(min_length=1)] | None = None
    header: bool | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    quoted: bool | None = None
    skip_ragged_rows: bool = False
    documents: Literal["files", "paragraphs", "lines", "ids"] | None = None
    rows: tuple[Count, Count] | None = None  # the first and the last to use

    @model_validator(mode="after")
    def _rows_rise(self) -> Self:
        if self.rows and self.rows[0] > self.rows[1]:
            raise ValueError(f"rows={list(self.rows)} must be a first row and a last one")
        return self


class WithDocuments(Reading):
    """How to read a corpus whose rows may belong together in documents."""

    document_column: Annotated[str, BeforeValidator(str)] | None = None
    document_ids: File | None = None  # a line for each row

    @property
    def text_files(self) -> list[Path | Download]:
        """The files of its rows."""
        raise NotImplementedError

    @property
    def files(self) -> list[Path | Download]:
        return [*self.text_files, *([self.document_ids] if self.document_ids else [])]

    @property
    def names_documents(self) -> bool:
        """Whether the entry says how its rows belong together."""
        return bool(self.document_column or self.document_ids or self.documents not in (None, "lines"))

    @model_validator(mode="after")
    def _has_one_kind_of_documents(self) -> Self:
        if len([way for way in (self.document_column, self.document_ids, self.documents) if way]) > 1:
            raise ValueError("give only one of `documents`, `document_column` and `document_ids`")
        return self


class _Role(Section):
    """What a corpus is to the run: its weight, its tag, its languages and its direction."""

    weight: Annotated[float, Field(gt=0, le=limits.MOST_WEIGHT)] = 1.0
    tag: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    direction: Literal["forward", "reverse", "both"] = "forward"


class PairedFiles(WithDocuments, _Role):
    """A corpus whose sides lie in files of their own, which pair line by line."""

    source: File
    target: File
    references: list[File] = []  # besides the target
    alignments: File | None = None  # for training: a line of links for each pair

    @property
    def text_files(self) -> list[Path | Download]:
        return [self.source, self.target, *([self.alignments] if self.alignments else self.references)]

    @model_validator(mode="after")
    def _has_a_column_a_file(self) -> Self:
        if self.alignments and self.references:
            raise ValueError("`alignments` are for a training corpus, and `references` for a held-out one")
        if self.columns and len(self.columns) != len(self.text_files):
            count = len(self.text_files)
            raise ValueError(f"columns={self.columns} must name one column for each of the {count} files")
        return self


class OneFile(WithDocuments, _Role):
    """A corpus whose one file has all its columns."""

    path: File
    rejected: Annotated[str, BeforeValidator(str)] | None = None  # the column of the texts that are worse

    @property
    def text_files(self) -> list[Path | Download]:
        return [self.path]


class Translated(WithDocuments, _Role):
    """Text of one side, whose other side a model writes."""

    translated_by: AbsolutePath  # a config, or a model
    source: File | None = None
    target: File | None = None
    decode: dict[str, Any] = {}

    @property
    def text_files(self) -> list[Path | Download]:
        return [file for file in (self.source, self.target) if file]

    @model_validator(mode="after")
    def _has_one_side(self) -> Self:
        if len(self.text_files) != 1:
            raise ValueError(
                "with translated_by, give a `target` to back-translate or a `source` to distil, and not both"
            )
        return self


class Sampled(Reading, _Role):
    """Sources with their references, for which a model's best and worst samples become a preference."""

    sampled_by: AbsolutePath  # a config, or a model
    path: File | None = None
    source: File | None = None
    target: File | None = None
    samples: Annotated[int, Field(ge=2, le=limits.MOST_SAMPLES)] = 8
    ranked_by: Rewarded = (RewardChoice(name="chrf"),)
    decode: dict[str, Any] = {}

    @property
    def files(self) -> list[Path | Download]:
        return [file for file in (self.path, self.source, self.target) if file]

    @property
    def given(self) -> OneFile | PairedFiles:
        """The corpus of the sources and the references."""
        kind = OneFile if self.path else PairedFiles
        return kind(**{key: value for key, value in self if key in kind.model_fields})

    @model_validator(mode="after")
    def _has_both_sides(self) -> Self:
        if len(self.files) != (1 if self.path else 2):
            raise ValueError("with sampled_by, give the sources and references as `path`, or as `source` and `target`")
        return self


class Synthetic(_Role):
    """A part of the corpus that manyheads makes up, for the quickstart and the tests."""

    synthetic: Literal["train", "valid", "test"]

    @property
    def files(self) -> list[Path | Download]:
        return []


FILE_KEYS = {key for kind in (PairedFiles, OneFile, Translated, Sampled) for key in keys_with(kind, is_path=True)}


def each_way(entries: list[Any]) -> list[Any]:
    """Return the entries with each one for both directions as two.

    The reversed ones come last, so that the others keep their numbers.
    """
    both = [entry for entry in entries if entry.direction == "both"]
    forward = [entry.model_copy(update={"direction": "forward"}) if entry in both else entry for entry in entries]
    return forward + [entry.model_copy(update={"direction": "reverse"}) for entry in both]


def file_names(entry: Any) -> list[str]:
    """Return the last part of the path of each of an entry's files."""
    files = entry.text_files if isinstance(entry, WithDocuments) else entry.files
    paths = (file.member or file.name if isinstance(file, Download) else str(file) for file in files)
    return [posixpath.basename(path) for path in paths]


def folder_ending(corpora: list[Any], lists: list[list[Any]], first_folder: Path) -> str:
    """Return what the name of a phase's data folder adds to the first's. `lists` has the corpora of the phases so far.

    It follows from the files' names and not from their places, so that a run finds the folder after a move.
    """

    def described(entries: list[Any]) -> str:
        settings = (entry.model_dump_json(exclude=FILE_KEYS, exclude_defaults=True) for entry in entries)
        return repr(list(zip(map(file_names, entries), settings, strict=True)))

    def ending(text: str) -> str:
        return f"-{zlib.crc32(text.encode()):08x}"

    by_places = ending("".join(entry.model_dump_json(exclude_defaults=True) for entry in corpora))  # up to format 2
    if Path(f"{first_folder}{by_places}").exists():
        return by_places
    names = [file_names(entry) for entry in corpora]
    namesakes = [each for each in lists if [file_names(entry) for entry in each] == names]
    return ending(f"{described(corpora)} {namesakes.index(corpora)}")


def _corpus_kind(value: Any) -> str:
    """Return which kind of corpus an entry is, by the keys that it has."""
    keys = value if isinstance(value, dict) else getattr(value, "__dict__", ())
    kinds = {"synthetic": "<synthetic>", "translated_by": "<translated>", "sampled_by": "<sampled>", "path": "<one>"}
    return next((kind for key, kind in kinds.items() if key in keys), "<paired>")


CorpusConfig = Annotated[
    Annotated[PairedFiles, Tag("<paired>")]
    | Annotated[OneFile, Tag("<one>")]
    | Annotated[Translated, Tag("<translated>")]
    | Annotated[Sampled, Tag("<sampled>")]
    | Annotated[Synthetic, Tag("<synthetic>")],
    Discriminator(_corpus_kind),
]
