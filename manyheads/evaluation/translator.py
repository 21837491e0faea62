"""The Python interface to a trained model."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from manyheads.checkpoint.model_folder import ModelCard, ModelFolder
from manyheads.config.parsing import validate
from manyheads.config.schema import DecodeConfig
from manyheads.data.tokenizer import with_prefix
from manyheads.errors import UserError
from manyheads.evaluation.ensemble import Ensemble, PairScore, Translation
from manyheads.parallel.grid import Grid

log = logging.getLogger(__name__)


class Translator:
    """Translates with a model folder, a checkpoint or a run folder, or with a list of them, in this process.

    `device` is CUDA by default if there is one. `settings` are `prefix` and the keys of the config's `decode`, by
    default the (first) model's own; they can also be given for one call.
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
            raise UserError("a translator needs at least one model")
        self._card, self._settings = folders[0].card, settings
        with_settings(self._card, settings | {"prefix": ""})
        grid = Grid(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
        self._ensemble = Ensemble.load(folders, grid, precision)

    def translate(self, sentences: Iterable[str], **settings: Any) -> list[str]:
        """The best translation of each sentence, or a sampled one. A blank gives a blank."""
        return [translations[0].text for translations in self.n_best(sentences, 1, **settings)]

    def n_best(self, sentences: Iterable[str], n: int, **settings: Any) -> list[list[Translation]]:
        """`n` translations of each sentence with their scores, best first."""
        if isinstance(sentences, str):
            raise TypeError("expected a list of sentences, not one string")
        decode, prefix = with_settings(self._card, self._settings | settings)
        return self._ensemble.translate([with_prefix(prefix, text) for text in sentences], decode, n)

    def score(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> list[PairScore]:
        """How likely each target is as the translation of its source."""
        decode, prefix = with_settings(self._card, self._settings | settings)
        return self._ensemble.score([(with_prefix(prefix, source), target) for source, target in pairs], decode)


def with_settings(card: ModelCard, settings: dict[str, Any]) -> tuple[DecodeConfig, str | None]:
    """A model's way to decode and its prefix, as `settings` change them."""
    changes = dict(settings)
    if "prefix" not in changes and card.tags:
        log.warning(
            "This model was trained with a tag before each source: give one as the prefix (%s)", ", ".join(card.tags)
        )
    prefix = changes.pop("prefix", card.prefix)
    return validate(DecodeConfig, card.decode.model_dump() | changes, "decoding"), prefix
