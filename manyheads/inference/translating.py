"""The `translate` command: lines for lines, or a document for a document."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from manyheads.checkpoint.replacing import standard_input
from manyheads.config.corpora import Reading, WithDocuments
from manyheads.config.reading import validate
from manyheads.data.corpora.columns import SOURCE, Side
from manyheads.data.corpora.documents import Documents, numbered
from manyheads.data.corpora.inputs import Input
from manyheads.data.tokenizers.base import with_prefix
from manyheads.decoding.context import in_documents
from manyheads.decoding.ensemble import Ensemble
from manyheads.documents.details import Details, details_as_is, faults_as_is
from manyheads.documents.formats.base import FileFormat
from manyheads.documents.formats.choice import check_suffix, format_of_document
from manyheads.documents.glossary import Glossary
from manyheads.documents.glossary_files import glossary_of
from manyheads.documents.real_text import RealText
from manyheads.documents.scope import Scope, Setting, checked_scope, documents_of_lines, documents_of_passages
from manyheads.errors import UserError
from manyheads.files import remembered_digest
from manyheads.inference.looking_back import LookBack, documents_of_input
from manyheads.inference.sharing import Answer
from manyheads.inference.streaming import Streaming
from manyheads.ranks.job import LocalJob
from manyheads.tasks.trained import Trained

_JSON_LINES = (".jsonl", ".ndjson")
_ONLY_DOCUMENTS = ("markdown", "html")


@dataclass(frozen=True)
class Translating:
    """One input, and what is to be written for it."""

    streaming: Streaming
    input: Path | None
    reading: dict[str, Any]
    document: FileFormat | None  # or else it is answered line by line
    n_best: int | None
    as_is: bool
    as_json: bool
    glossary: Glossary
    scope: Scope

    @classmethod
    def of(
        cls,
        streaming: Streaming,
        input: Path | None,
        reading: dict[str, Any],
        n_best: int | None,
        as_is: bool,
        as_json: bool,
        glossary: Path | None,
        glossary_columns: Sequence[str] | None,
        context: Scope | None = None,
        document_column: str | None = None,
        document_ids: Path | None = None,
    ) -> Self:
        """Settle how the input is read, and refuse options that do not go together or an output that would mislead."""
        if n_best and as_json:
            raise UserError("--json is for the best translation alone, and not for --n-best")
        streaming.check_output(input or standard_input(), glossary)
        languages = streaming.request.languages_of_text
        is_plain = bool(as_is or n_best or not streaming.models[0].sentence_language(streaming.request))
        kind = None if is_plain else format_of_document(input, reading["format"], None if as_json else streaming.output)
        document = None
        if kind:
            columns = reading["columns"] or ()
            if len(columns) > (1 if kind.takes_columns else 0):
                raise UserError("--column names the one column of a table, or the one key of JSON, that is translated")
            document = kind(languages, validate(Reading, reading | {"format": None}, input or "the input"))
        elif reading["format"] in _ONLY_DOCUMENTS:
            raise UserError(f"--format {reading['format']} needs a model that translates, and no --as-is or --n-best")
        terms = glossary_of(glossary, languages, glossary_columns)
        carried = streaming.models[0].card.carried
        naming = {"document_column": document_column, "document_ids": document_ids}
        documents = None
        usual = document.usual_scope if document else "paragraph"
        if carried.tokens and not document and input and input.is_file():
            usual, documents = _documents_in(input, reading | naming, languages[0])
        elif any(naming.values()):
            raise UserError(
                "--document-column and --document-ids are for a model trained with data.context, and an --input file "
                "that is answered line by line"
            )
        scope = checked_scope(context, usual, carried.tokens)
        if scope == "file" or (scope == "paragraph" and not document):
            streaming = replace(streaming, look_back=LookBack(carried.most_sentences, documents))
        translating = cls(streaming, input, reading, document, n_best, as_is or bool(n_best), as_json, terms, scope)
        translating._check_suffix()
        return translating

    def _check_suffix(self) -> None:
        """Refuse an output whose suffix promises another format than it will have."""
        output = self.streaming.output
        own_suffix = (Input(self.input).name.suffix,) if self.input else ()
        if self.as_json:
            check_suffix(output, _JSON_LINES, "a JSON object on each line", "End it in .jsonl")
        elif self.document:
            suffixes = self.document.suffixes
            check_suffix(output, (*suffixes, *own_suffix), "a file of the input's kind", f"End it in {suffixes[0]}")
        elif self.n_best:
            check_suffix(output, (".tsv",), "an n-best list", "End it in .tsv")
        else:
            advice = "End it in .txt. Only a document or a table comes back in its own format, and not with --as-is"
            check_suffix(output, own_suffix if self.reading["format"] == "text" else (), "plain lines", advice)

    def run(self, job: LocalJob) -> None:
        """Translate the input, and write the output."""
        identity = (
            "translate",
            self.document,
            self.n_best,
            self.as_is,
            self.as_json,
            self.glossary,
            self._setting_of_context,
        )
        if not self.document:
            self.streaming.answer_lines(self.input, self.reading, self._lines, job, *identity)
        elif self.input and self.input.is_file():
            passages = partial(self.document.passages, Input(self.input))
            self.streaming.answer_items(self.input, passages, self._passages, job, *identity)
        else:
            with TemporaryDirectory() as folder:  # a document is parsed whole, and a table is read twice
                copy = Path(folder, "input")
                with copy.open("wb") as file, self.input.open("rb") if self.input else sys.stdin.buffer as pipe:
                    shutil.copyfileobj(pipe, file)
                self.streaming.answer_items(copy, partial(self.document.passages, Input(copy)), self._passages, job)

    @property
    def _setting_of_context(self) -> tuple:
        """All that decides which sentences are one another's context."""
        documents = self.streaming.look_back and self.streaming.look_back.documents
        if not documents:
            return (self.scope,)
        digests = [remembered_digest(file.path, "sha256") for file in documents.id_files]
        return self.scope, documents.entry.document_column, digests

    def _real_text(self, model: Trained) -> RealText | None:
        streaming = self.streaming
        return RealText.of(streaming.models[0], streaming.dividing(model), streaming.request, self.as_is, self.glossary)

    def _with_those_before(self, items: list) -> tuple[list, int]:
        """Return some lines or passages behind those that their context needs, and the count of the latter."""
        if not (self.streaming.look_back and items):
            return items, 0
        before = items[0].before
        return [*before, *(following.item for following in items)], len(before)

    def _passages(self, model: Trained, items: list, _first: int) -> Iterator[Answer]:
        """Yield the translation of each passage of a document, or the details of each of its texts that has words."""
        real_text = self._real_text(model)
        assert real_text
        passages, done = self._with_those_before(items)
        setting = Setting(documents_of_passages(len(passages), self.scope), done)
        prefixes = [self.streaming.models[0].whole_prefix(self.streaming.prefix)] * len(passages)
        for passage, (text, faults, details) in zip(
            passages[done:], real_text.translate(passages, prefixes, self.as_json, setting), strict=True
        ):
            if self.as_json:
                text = "".join(_as_json(each, passage.line) for each in details if each.source_words or each.faults)
            yield Answer(text, faults, passage.line)

    def _lines(self, model: Trained, items: list, first: int) -> Iterator[str | Answer]:
        """Yield the translation of each line, or its details, or with `n_best` that many lines for it."""
        streaming = self.streaming
        stored = streaming.models[0]
        real_text = self._real_text(model)
        all_lines, done = self._with_those_before(items)
        lines = all_lines[done:]
        documents = documents_of_lines(all_lines, self.scope)
        if streaming.look_back and items:  # the input's own documents part the lines further
            given = [items[0].document] * done + [following.document for following in items]
            documents = list(numbered(zip(given, documents, strict=True)))
        sources = stored.sources(lines, streaming.prefix, first)  # which also warns of lines that lack a tag
        if not real_text:
            before = [
                with_prefix(streaming.prefix, line) for line in stored.with_own_tag(all_lines[:done], streaming.prefix)
            ]
            ensemble = in_documents(streaming.dividing(model), [*before, *sources], documents, streaming.decode, done)
            yield from self._lines_as_they_are(ensemble, lines, sources, first)
            return
        # Python and some editors would end a line of output at a character such as U+2028.
        unbroken = ["\n".join(" ".join(part.splitlines()) for part in line.split("\n")) for line in all_lines]
        tagged = stored.with_own_tag(unbroken, streaming.prefix)
        translated = real_text.translate_lines(tagged, streaming.prefix, first, self.as_json, Setting(documents, done))
        for number, (line, (text, faults, details)) in enumerate(zip(lines, translated, strict=True), first):
            one_line = " ".join(text.split("\n"))  # a cell of a table may have had several
            yield Answer(
                _as_json(details[0]._replace(source=line), number) if details else f"{one_line}\n", faults, number
            )

    def _lines_as_they_are(
        self, model: Ensemble, lines: list[str], sources: list[str], first: int
    ) -> Iterator[str | Answer]:
        """Yield each whole line's translation or details, or with `n_best` lines of its number, a score and a text."""
        decode = self.streaming.decode
        if self.as_json:
            all_details = details_as_is(model, decode, lines, sources, first)
            yield from (Answer(_as_json(each, line), each.faults, line) for line, each in enumerate(all_details, first))
            return
        translates = self.streaming.models[0].sentence_language(self.streaming.request)
        lists = model.translate(sources, decode, self.n_best or 1, first)
        for number, (line, translations) in enumerate(zip(lines, lists, strict=True), first):
            for text, score in translations:
                if self.n_best:
                    yield f"{number}\t{score:.4f}\t{text}"
                else:
                    yield Answer(f"{text}\n", faults_as_is(line, text) if translates else (), number)


def _documents_in(path: Path, reading: dict[str, Any], lang: str | None) -> tuple[Scope, Documents | None]:
    """Return how far a context reaches by default in a file that is answered line by line, and any documents of its."""
    entry = validate(WithDocuments, reading, path)
    if isinstance(entry.document_ids, Path) and not entry.document_ids.is_file():
        raise UserError(f"there is no file {entry.document_ids}")
    documents = documents_of_input(path, Side(SOURCE, lang, entry.columns[0] if entry.columns else None), entry)
    if entry.names_documents or documents.has_own_ids:
        return "file", documents
    return "paragraph" if documents.has_lines else "line", None


def _as_json(details: Details, line: int) -> str:
    """Return a line of JSON for one text, which lies at this line of the input."""
    return json.dumps({"line": line, **details._asdict()}, ensure_ascii=False) + "\n"
