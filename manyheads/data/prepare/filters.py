"""Checks of a pair's text for what crawled corpora are full of."""

import logging
import re
import unicodedata
from collections.abc import Callable

import regex

from manyheads.data.corpora.corpus import Corpus
from manyheads.data.corpora.identification import identifier, labels_for
from manyheads.data.corpora.languages import language_code, stated_script, usual_script

log = logging.getLogger(__name__)

Filter = Callable[[str, str], bool]  # whether a source and a target are to be left out

_LEAST_MARGIN = 10.0  # by which another language's log-probability must beat the expected one's
_SCRIPTS = {"Hans": ["Hani"], "Hant": ["Hani"], "Jpan": ["Hani", "Hira", "Kana"], "Kore": ["Hang", "Hani"]}
# The languages that are widely written in more than one script.
_ALL_SCRIPTS = dict.fromkeys(("sr", "bs", "cnr", "uz", "az", "kk", "tk", "tt"), ("Latn", "Cyrl")) | {
    "ku": ("Latn", "Arab"),
    "pa": ("Guru", "Arab"),
    "ks": ("Arab", "Deva"),
    "sd": ("Arab", "Deva"),
    "mn": ("Cyrl", "Mong"),
}
_CHINESE_CODECS = {"Hans": ("gb2312", "big5"), "Hant": ("big5", "gb2312")}  # the script's own, and the other's


def filters_for(corpus: Corpus) -> dict[str, Filter]:
    """Return the filters that `data.clean` turns on for a corpus, by their reasons in the report, quickest first."""
    clean = corpus.data.clean
    languages = [lang or "" for lang in corpus.languages]
    filters: dict[str, Filter] = {"numbers": numbers_differ} if clean.numbers else {}
    for reason, new_check in {"script": _script_check, "language": language_check}.items():
        if getattr(clean, reason):
            filters[reason] = _on_either_side(*map(new_check, languages))
    return filters


def _on_either_side(source: Callable[[str], bool], target: Callable[[str], bool]) -> Filter:
    """Return a filter that leaves a pair out if the check of its source or of its target is true."""
    return lambda first, second: source(first) or target(second)


def numbers_differ(source: str, target: str) -> bool:
    """Return whether both sides have numbers in digits, and share none.

    A number may be written as a word, or in another format, so one in common is enough.
    """
    first = numbers_in(source)
    second = numbers_in(target)
    return bool(first and second and first.isdisjoint(second))


def numbers_in(text: str) -> set[str]:
    """Return the numbers in a text, each without its outer zeros.

    One that may be an hour is also there as a clock of 12 hours has it.
    """
    without_separators = re.sub(r"(?<=\d)[.,'\s](?=\d)", "", text)
    runs = [*re.findall(r"\d+", text), *re.findall(r"\d+", without_separators)]
    numbers = {"".join(str(unicodedata.digit(digit)) for digit in run) for run in runs}
    hours = {f"{int(number) % 12} o'clock" for number in numbers if len(number) <= 2 and 0 < int(number) <= 24}
    return {number.strip("0") for number in numbers} | hours


def _script_check(lang: str) -> Callable[[str], bool]:
    """Return a function that tells whether a text is mostly in another script than the language's."""
    if not (usual := usual_script(lang)):
        log.warning("data.clean.script does not know the script of %r, and passes that side", lang)
        return lambda _: False
    stated = stated_script(lang)
    scripts = (stated,) if stated else _ALL_SCRIPTS.get(language_code(lang), (usual,))
    names = [name for script in scripts for name in _SCRIPTS.get(script, [script])]
    letter_of_script = regex.compile("|".join(rf"\p{{Script={name}}}" for name in names))
    weight = 4 if usual in _SCRIPTS else 1  # such a character is worth about a word of a Latin name

    def is_wrong(text: str) -> bool:
        letters = len(letter_of_script.findall(text))
        if weight * letters < len(regex.findall(r"\p{L}", text)) - letters:
            return True
        if stated not in _CHINESE_CODECS:
            return False
        # Simplified and traditional characters are one script in Unicode. Each kind's old encoding lacks the other.
        in_own, in_other = (len(text.encode(codec, "ignore").decode(codec)) for codec in _CHINESE_CODECS[stated])
        return in_other > in_own + 1

    return is_wrong


def language_check(lang: str) -> Callable[[str], bool]:
    """Return a function that tells whether a text is clearly in another language. A short one seldom is."""
    labels = labels_for(lang)
    if not labels:
        log.warning("py3langid does not know the language %r, so no text is taken to be in another", lang)
        return lambda _: False

    def is_wrong(text: str) -> bool:
        if identifier().classify(text)[0] in labels:
            return False
        scores = dict(identifier().rank(text))
        return max(scores.values()) - max(scores[label] for label in labels) > _LEAST_MARGIN

    return is_wrong
