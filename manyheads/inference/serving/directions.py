"""The languages that a served model translates between, by the codes that clients use."""

import math
import re
from typing import Any, NamedTuple

import langcodes

from manyheads.checkpoint.model_folder import DecodingRequest, ModelDescription
from manyheads.config.prompts import names_in
from manyheads.data.corpora.identification import identifier
from manyheads.data.corpora.languages import code_of_tag, language_code
from manyheads.errors import UserError
from manyheads.wording import shortened

_ALIASES = {"zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate's own


class Detected(NamedTuple):
    """The language that a text seems to be in."""

    language: str
    confidence: float  # from 0 to 100


def detected(text: str, among: list[str] | None = None) -> Detected:
    """Return the likeliest language of a text, or the likeliest of some."""
    ranked = identifier().rank(text)
    best_score = ranked[0][1]
    total = sum(math.exp(score - best_score) for _, score in ranked)
    for language, score in ranked:
        if not among or language in among:
            return Detected(language, round(100 * math.exp(score - best_score) / total, 1))
    return Detected((among or ["en"])[0], 0.0)


class Directions:
    """The pairs of languages of one model, and the settings that choose each."""

    def __init__(self, model: ModelDescription, own: DecodingRequest) -> None:
        self._model = model
        self._own = [lang and language_code(lang) for lang in own.languages_of_text]
        of_tokenizer = [code_of_tag(code.strip("_<>")) for code in model.languages]
        of_tags = [code_of_tag(re.sub(r"^(<2|>>)|[<>]", "", tag)) for tag in model.tags]
        self._asks_by_name = "target_language" in names_in(model.card.prompt or "")  # so it may be asked for any
        self.sources = sorted({code for code in (self._own[0], *of_tokenizer) if code})
        self.targets = sorted({code for code in (self._own[1], *of_tokenizer, *of_tags) if code})

    def listing(self) -> list[dict[str, Any]]:
        """Return each language with its name and those that it can be translated into."""
        return [
            {
                "code": code,
                "name": langcodes.Language.get(code).display_name(),
                "targets": [target for target in self.targets if target != code] if code in self.sources else [],
            }
            for code in sorted({*self.sources, *self.targets})
        ]

    def settings(self, source: str, target: str) -> tuple[tuple[str, str], ...]:
        """Return what the model must be told to translate between two languages, or refuse them."""
        asked = [_ALIASES.get(lang, lang) for lang in (source, target)]
        codes = [code_of_tag(lang) for lang in asked]
        for lang, code, known, direction in zip(
            asked, codes, (self.sources, self.targets), ("from", "into"), strict=True
        ):
            is_open = (
                not known or self._asks_by_name or (direction == "from" and self._model.tags)
            )  # a card does not list its sources
            if not code or (code not in known and not is_open):
                raise UserError(f"{shortened(lang)} is not supported: this translates {direction} {', '.join(known)}")
        is_told = self._model.languages or self._asks_by_name
        if not is_told and (codes[1] == self._own[1] or not self.targets):
            return ()
        return ("source_lang", asked[0]), ("target_lang", asked[1])

    def is_own(self, settings: dict[str, str]) -> bool:
        """Return whether these settings choose the pair of languages that the server was started for."""
        return not settings or list(map(language_code, settings.values())) == self._own
