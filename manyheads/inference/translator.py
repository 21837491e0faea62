"""The Python interface to a trained model."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from manyheads.checkpoint.model_folder import Languages
from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.conversations import Message, as_cell, checked_messages
from manyheads.data.links import Link
from manyheads.decoding.alignment import links_of_pairs
from manyheads.decoding.context import in_documents
from manyheads.decoding.ensemble import Ensemble, PairScore, Translation
from manyheads.documents.details import Details, details_as_is
from manyheads.documents.formats.choice import format_named
from manyheads.documents.glossary_files import Given, glossary_of
from manyheads.documents.real_text import RealText, Translated
from manyheads.documents.scope import Scope, Setting, checked_scope, documents_of_lines, documents_of_passages
from manyheads.errors import UserError
from manyheads.inference.exported import load_stored, stored_model
from manyheads.tasks.base import Prediction


class _Loaded:
    """A model folder, a checkpoint or a run folder, or a list of them as an ensemble, in this process.

    `device` is CUDA by default if there is one. `settings` are `prefix`, `source_lang`, `target_lang` and the keys of
    the config's `decode`, by default the (first) model's own; they can also be given for one call.
    """

    def __init__(
        self,
        model: str | Path | Sequence[str | Path],
        device: str | torch.device | None = None,
        precision: str = "auto",
        **settings: Any,
    ) -> None:
        paths = [model] if isinstance(model, str | Path) else model
        folders = [stored_model(Path(path)) for path in paths]
        if not folders:
            raise UserError("at least one model is needed")
        self._first = folders[0]
        self._settings = settings
        task = self._first.card.task
        if isinstance(self, Translator) and task.cls.command != "translate":
            raise UserError(f"{self._first.path} is a model for {task}: use manyheads.Predictor")
        self._first.decoding(settings)  # refuses bad settings before the weights are loaded
        self._task, self._ensemble = load_stored(folders, device, precision)

    def _prepared(self, texts: Iterable[str], settings: dict[str, Any]) -> tuple[Ensemble, list[str], DecodeConfig]:
        """Return what one call needs: the ensemble for its languages, the texts with any prefix, and how to decode."""
        if isinstance(texts, str):
            raise TypeError("expected a list of sentences, not one string")
        request = self._first.decoding(self._settings | settings)
        model = self._ensemble.between(*request.languages).dividing(request.prefix, self._first.longest_part(request))
        return model, self._first.sources(texts, request.prefix), request.decode


class Predictor(_Loaded):
    """A trained model of any task, loaded in this process to predict from texts."""

    def predict(self, texts: Iterable[str | list[Message]], **settings: Any) -> list[Prediction]:
        """Return each text's label, tags, tree, filled masks, continuation or translation. A blank gives a blank.

        A model for instructions also answers a list of messages, each with a `role` and a `content`.
        """
        given = texts if isinstance(texts, str) else map(self._as_text, texts)  # `_prepared` refuses one string
        return self._task.predict(*self._prepared(given, settings))

    def _as_text(self, given: str | list[Message]) -> str:
        """Return a text as it is, and a conversation as the task takes one."""
        if isinstance(given, str):
            return given
        if self._task.columns()[0].content != "conversation":
            raise TypeError(f"a model for {self._first.card.task} takes texts, and not {type(given).__name__}")
        return as_cell(checked_messages(given, "a conversation")) if given else ""


class Translator(_Loaded):
    """A trained translation model, loaded in this process to translate texts and to score translations."""

    def translate(
        self,
        sentences: Iterable[str],
        as_is: bool = False,
        glossary: Given = None,
        *,
        glossary_columns: Sequence[str] | None = None,
        format: str | None = None,
        context: Scope | None = None,
        **settings: Any,
    ) -> list[str]:
        """Return the best translation of each text, or a sampled one. A blank gives a blank.

        Unless it is taken `as_is`, a text is translated a sentence at a time, and its markup comes through unchanged.
        With a `format`, such as `html`, each text is a whole document of that format. For a model that was trained
        with context, each text is a document by itself, unless the texts are the lines of a `paragraph` or a `file`.
        """
        texts = sentences if isinstance(sentences, str) else list(sentences)  # `_prepared` refuses one string
        model, sources, decode = self._prepared(texts, settings)
        real_text = self._real_text(model, as_is, glossary, glossary_columns, settings)
        if format:
            return self._documents(real_text, texts, format, context, settings)
        documents = documents_of_lines(texts, checked_scope(context, "line", model.context.tokens))
        if real_text:
            return [line.text for line in self._lines(real_text, texts, documents, settings, with_details=False)]
        return [best.text for (best,) in in_documents(model, sources, documents, decode).translate(sources, decode)]

    def details(
        self,
        sentences: Iterable[str],
        as_is: bool = False,
        glossary: Given = None,
        *,
        glossary_columns: Sequence[str] | None = None,
        context: Scope | None = None,
        **settings: Any,
    ) -> list[Details]:
        """Translate as `translate` does, and return each text's scores, word alignment and faults too."""
        texts = sentences if isinstance(sentences, str) else list(sentences)
        model, sources, decode = self._prepared(texts, settings)
        documents = documents_of_lines(texts, checked_scope(context, "line", model.context.tokens))
        if real_text := self._real_text(model, as_is, glossary, glossary_columns, settings):
            lines = self._lines(real_text, texts, documents, settings, with_details=True)
            return [line.details[0]._replace(source=text) for line, text in zip(lines, texts, strict=True)]
        return details_as_is(in_documents(model, sources, documents, decode), decode, texts, sources)

    def align(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> list[list[Link]]:
        """Return each pair's links: a source word's index and a target word's, counted from 0 between spaces."""
        listed = list(pairs)
        model, sources, decode = self._prepared([source for source, _ in listed], settings)
        return links_of_pairs(model, listed, sources, decode)

    def languages(self, **settings: Any) -> Languages:
        """Return the languages that it translates from and to with these settings, as far as the model knows them."""
        return self._first.decoding(self._settings | settings).languages_of_text

    def _real_text(
        self, model: Ensemble, as_is: bool, glossary: Given, columns: Sequence[str] | None, settings: dict[str, Any]
    ) -> RealText | None:
        """Return the translator of real text for one call, or None if texts are to be taken as they are."""
        request = self._first.decoding(self._settings | settings)
        return RealText.of(
            self._first, model, request, as_is, glossary_of(glossary, request.languages_of_text, columns)
        )

    def _lines(
        self,
        real_text: RealText,
        texts: Sequence[str],
        documents: list[int],
        settings: dict[str, Any],
        with_details: bool,
    ) -> list[Translated]:
        """Translate each text as a string."""
        prefix = self._first.decoding(self._settings | settings).prefix
        return real_text.translate_lines(
            self._first.with_own_tag(texts, prefix), prefix, 1, with_details, Setting(documents)
        )

    def _documents(
        self,
        real_text: RealText | None,
        texts: Sequence[str],
        format: str,
        context: Scope | None,
        settings: dict[str, Any],
    ) -> list[str]:
        """Translate each text as a document of this format, with the sentences of all of them in one set of batches."""
        if not real_text:
            raise UserError("a format is for a model that translates, and not for as_is")
        request = self._first.decoding(self._settings | settings)
        reader = format_named(format)(request.languages_of_text)
        documents = [list(reader.passages_of(text, f"text {number}")) for number, text in enumerate(texts, 1)]
        passages = list(chain.from_iterable(documents))
        scope = checked_scope(context, reader.usual_scope, real_text.model.context.tokens)
        owners = [number for number, document in enumerate(documents) for _ in document]
        setting = Setting(owners if scope == "file" else documents_of_passages(len(passages), scope))
        prefixes = [self._first.whole_prefix(request.prefix)] * len(passages)
        translated = iter(real_text.translate(passages, prefixes, setting=setting))
        return ["".join(passage.text for passage in islice(translated, len(document))) for document in documents]

    def n_best(
        self, sentences: Iterable[str], n: int, *, context: Scope | None = None, **settings: Any
    ) -> list[list[Translation]]:
        """Return `n` translations of each sentence with their scores, best first."""
        model, sources, decode = self._prepared(sentences, settings)
        documents = documents_of_lines(sources, checked_scope(context, "line", model.context.tokens))
        return in_documents(model, sources, documents, decode).translate(sources, decode, n)

    def score(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> list[PairScore]:
        """Return how likely each target is as the translation of its source."""
        listed = list(pairs)
        model, sources, decode = self._prepared([source for source, _ in listed], settings)
        targets = [target for _, target in listed]
        return model.score(list(zip(sources, targets, strict=True)), decode)
