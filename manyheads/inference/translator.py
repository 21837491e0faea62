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
        paths = [model] if isinstance(model, str | Path) else model
        folders = [ModelFolder.find(Path(path)) for path in paths]
        if not folders:
            raise UserError("at least one model is needed")
        self._first = folders[0]
        self._settings = settings
        task = self._first.card.task
        if isinstance(self, Translator) and task.cls.command != "translate":
            raise UserError(f"{self._first.path} is a model for {task}: use manyheads.Predictor")
        self._first.decoding(settings)  # refuses bad settings before the weights are loaded
        grid = Grid(choose_backend(device))
        self._task, self._ensemble = load_trained(folders, grid, precision)

    def _prepared(self, texts: Iterable[str], settings: dict[str, Any]) -> tuple[Ensemble, list[str], DecodeConfig]:
        """Return what one call needs: the ensemble for its languages, the texts with any prefix, and how to decode."""
        if isinstance(texts, str):
            raise TypeError("expected a list of sentences, not one string")
        request = self._first.decoding(self._settings | settings)
        model = self._ensemble.between(*request.languages).dividing(request.prefix, self._first.longest_part(request))
        return model, self._first.sources(texts, request.prefix), request.decode


class Predictor(_Loaded):
    """A trained model of any task, loaded in this process to predict from texts."""

    def predict(self, texts: Iterable[str], **settings: Any) -> list[Prediction]:
        """Return each text's label, tags, tree, filled masks, continuation or translation. A blank gives a blank."""
        return self._task.predict(*self._prepared(texts, settings))


class Translator(_Loaded):
    """A trained translation model, loaded in this process to translate texts and to score translations."""

    def translate(
        self,
        sentences: Iterable[str],
        as_is: bool = False,
        glossary: Mapping[str, str] | Path | str | None = None,
        **settings: Any,
    ) -> list[str]:
        """Return the best translation of each text, or a sampled one. A blank gives a blank.

        Unless it is taken `as_is`, a text is translated a sentence at a time, and its markup comes through unchanged.
        """
        texts = sentences if isinstance(sentences, str) else list(sentences)  # `_prepared` refuses one string
        request = self._first.decoding(self._settings | settings)
        model, sources, decode = self._prepared(texts, settings)
        if real_text := RealText.of(self._first, model, request, as_is, Glossary.of(glossary, request.languages)):
            return real_text.translate(self._first.with_own_tag(texts, request.prefix), request.prefix)
        return [best.text for (best,) in model.translate(sources, decode)]

    def n_best(self, sentences: Iterable[str], n: int, **settings: Any) -> list[list[Translation]]:
        """Return `n` translations of each sentence with their scores, best first."""
        model, sources, decode = self._prepared(sentences, settings)
        return model.translate(sources, decode, n)

    def score(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> list[PairScore]:
        """Return how likely each target is as the translation of its source."""
        listed = list(pairs)
        model, sources, decode = self._prepared([source for source, _ in listed], settings)
        targets = [target for _, target in listed]
        return model.score(list(zip(sources, targets, strict=True)), decode)
