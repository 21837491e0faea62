"""Checks of a pair's text for what crawled corpora are full of."""

import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import langcodes
import regex

from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.languages import code_of_tag, language_code

log = logging.getLogger(__name__)

Filter = Callable[[str, str], bool]  # whether a source and a target are to be left out

_LEAST_MARGIN = 10.0  # by which another language's log-probability must beat the expected one's
_SAMPLE = 200
_SCRIPTS = {"Hans": ["Hani"], "Hant": ["Hani"], "Jpan": ["Hani", "Hira", "Kana"], "Kore": ["Hang", "Hani"]}


def filters_for(corpus: Corpus) -> dict[str, Filter]:
    """By their reasons in the report, the quickest first."""
    clean, languages = corpus.data.clean, [lang or "" for lang in corpus.languages]
    filters: dict[str, Filter] = {"numbers": numbers_differ} if clean.numbers else {}
    for reason, new_check in {"script": _script_check, "language": language_check}.items():
        if getattr(clean, reason):
            filters[reason] = _on_either_side(*map(new_check, languages))
    return filters


def _on_either_side(source: Callable[[str], bool], target: Callable[[str], bool]) -> Filter:
    return lambda first, second: source(first) or target(second)


def numbers_differ(source: str, target: str) -> bool:
    """A number may be written as a word, or in another format. So only those sides differ that share no digits."""
    first, second = (
        {
            "".join(str(unicodedata.digit(digit)) for digit in run).strip("0")
            for run in (*re.findall(r"\d+", text), *re.findall(r"\d+", re.sub(r"(?<=\d)[.,'\s](?=\d)", "", text)))
        }
        for text in (source, target)
    )
    return bool(first and second and first.isdisjoint(second))


def _script_check(lang: str) -> Callable[[str], bool]:
    """Whether most of a text's words have no letter of the language's script."""
    tag = lang if code_of_tag(lang) else code_of_tag(language_code(lang))
    if not (script := tag and langcodes.Language.get(tag).maximize().script):
        log.warning("data.clean.script does not know the script of %r, and passes that side", lang)
        return lambda _: False
    own = regex.compile("|".join(rf"\p{{Script={name}}}" for name in _SCRIPTS.get(script, [script])))
    weight = 4 if script in _SCRIPTS else 1  # such a character is worth about a word of a Latin name

    def is_wrong(text: str) -> bool:
        letters = len(own.findall(text))
        return weight * letters < len(regex.findall(r"\p{L}", text)) - letters

    return is_wrong


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def language_check(lang: str) -> Callable[[str], bool]:
    """Whether a text is clearly in another language. A short one seldom is."""
    codes = [code for code, _ in _identifier().rank("") if language_code(code) == language_code(lang)]
    if not codes:
        log.warning("py3langid does not know the language %r, so no text is taken to be in another", lang)
        return lambda _: False

    def is_wrong(text: str) -> bool:
        if _identifier().classify(text)[0] in codes:
            return False
        scores = dict(_identifier().rank(text))
        return max(scores.values()) - max(scores[code] for code in codes) > _LEAST_MARGIN

    return is_wrong


def warn_if_swapped(corpus: Corpus, rows: Sequence[Sequence[str]]) -> None:
    sample, (source, target) = rows[:_SAMPLE], (language_code(lang or "") for lang in corpus.languages)
    found = [tuple(language_code(_identifier().classify(text)[0]) for text in row[:2]) for row in sample]
    if source != target and 2 * (swapped := found.count((target, source))) > len(sample):
        log.warning(
            "%s: %d of its first %d pairs run from %s to %s, and not the other way. Swap its sides, or its languages",
            *(corpus.key, swapped, len(sample), target, source),
        )
