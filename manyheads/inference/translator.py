"""The Python interface to a trained model."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from manyheads.backends.choice import choose_backend
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.decode import DecodeConfig
from manyheads.decoding.ensemble import Ensemble, PairScore, Translation
from manyheads.documents.glossary import Glossary
from manyheads.documents.lines import RealText
from manyheads.errors import UserError
from manyheads.parallel.grid import Grid
from manyheads.tasks.base import Prediction
from manyheads.tasks.trained import load_trained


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
        folders = [ModelFolder.find(Path(path)) for path in ([model] if isinstance(model, str | Path) else model)]
        if not folders:
            raise UserError("at least one model is needed")
        self._first, self._settings = folders[0], settings
        if isinstance(self, Translator) and (task := self._first.card.task).cls.command != "translate":
            raise UserError(f"{self._first.path} is a model for {task}: use manyheads.Predictor")
        self._first.decoding(settings)
        grid = Grid(choose_backend(device))
        self._task, self._ensemble = load_trained(folders, grid, precision)

    def _prepared(self, texts: Iterable[str], settings: dict[str, Any]) -> tuple[Ensemble, list[str], DecodeConfig]:
        if isinstance(texts, str):
            raise TypeError("expected a list of sentences, not one string")
        request = self._first.decoding(self._settings | settings)
        model = self._ensemble.between(*request.languages).dividing(request.prefix, self._first.longest_part(request))
        return model, self._first.sources(texts, request.prefix), request.decode


class Predictor(_Loaded):
    """For a model of any task."""

    def predict(self, texts: Iterable[str], **settings: Any) -> list[Prediction]:
        """Each text's label, tags, tree, filled masks, continuation or translation. A blank gives a blank."""
        return self._task.predict(*self._prepared(texts, settings))


class Translator(_Loaded):
    """For a translation model."""

    def translate(
        self,
        sentences: Iterable[str],
        as_is: bool = False,
        glossary: Mapping[str, str] | Path | str | None = None,
        **settings: Any,
    ) -> list[str]:
        """The best translation of each text, or a sampled one. A blank gives a blank.

        Unless it is taken `as_is`, a text is translated a sentence at a time, and its markup comes through unchanged.
        """
        texts, request = (
            sentences if isinstance(sentences, str) else list(sentences),
            self._first.decoding(self._settings | settings),
        )
        model, sources, decode = self._prepared(texts, settings)
        if real_text := RealText.of(self._first, model, request, as_is, Glossary.of(glossary, request.languages)):
            return real_text.translate(self._first.with_own_tag(texts, request.prefix), request.prefix)
        return [best.text for (best,) in model.translate(sources, decode)]

    def n_best(self, sentences: Iterable[str], n: int, **settings: Any) -> list[list[Translation]]:
        """`n` translations of each sentence with their scores, best first."""
        model, sources, decode = self._prepared(sentences, settings)
        return model.translate(sources, decode, n)

    def score(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> list[PairScore]:
        """How likely each target is as the translation of its source."""
        given = list(pairs)
        model, sources, decode = self._prepared([source for source, _ in given], settings)
        return model.score(list(zip(sources, [target for _, target in given], strict=True)), decode)
