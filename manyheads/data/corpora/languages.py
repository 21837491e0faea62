"""Language tags, however they are spelt."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from manyheads.errors import UserError

_WHOLE_SCRIPTS = {"Hang": "Kore"}  # Korean is tagged both ways
_MAIN_VARIETIES = {"no": "nb"}  # of a language that covers several, and that is no variety itself


@lru_cache(maxsize=1024)
def code_of_tag(tag: str) -> str | None:
    """Return a tag's language code, such as `zh` for `zh-CN`, `zho_Hans` and `cmn`, or None if it is not a tag."""
    with suppress(ValueError):
        language = langcodes.Language.get(tag).prefer_macrolanguage()
        if language.language and langcodes.Language.make(language.language).is_valid():
            return language.language
    return None


def language_code(tag_or_name: str) -> str:
    """Return the language code of a tag, or of a name such as `Chinese`. What is neither is returned in lower case."""
    with suppress(LookupError):
        return code_of_tag(tag_or_name) or code_of_tag(str(langcodes.find(tag_or_name))) or ""
    return tag_or_name.lower()


def is_other_language(stated: str | None, wanted: str | None) -> bool:
    """Return whether a file's tag surely names another language than the wanted one. An unknown tag names none."""
    code = code_of_tag(re.split("[@.]", stated)[0]) if stated else None  # a locale may have `@latin` or `.UTF-8`
    if not (code and wanted and code_of_tag(language_code(wanted))):
        return False
    return len({_MAIN_VARIETIES.get(each, each) for each in (code, language_code(wanted))}) > 1


def languages_named(name: str, other: str, expected: Collection[str]) -> set[str]:
    """Return the codes of the languages that a file's name has and its partner's lacks.

    That is `de` for `train.de-en.de` beside `train.de-en.en`. A word of three letters counts only if it is an expected
    language, since `src`, `dev` and `tok` are codes too.
    """
    words, other_words = (Counter(re.findall(r"[^\W_]+", text.lower())) for text in (name, other))
    codes = {word: code_of_tag(word) for word in words - other_words if word.isalpha()}
    return {code for word, code in codes.items() if code and (len(word) == 2 or code in expected)}


@lru_cache(maxsize=1024)
def language_words(lang: str) -> frozenset[str]:
    """Return the words that may stand for a language at the head of a column: its tag, its English and own names."""
    names = [lang]
    if code := code_of_tag(language_code(lang)):
        language = langcodes.Language.get(code)
        names += [code, language.display_name(), language.autonym()]
    return frozenset(" ".join(names).casefold().split())


def usual_script(lang: str) -> str | None:
    """Return the script that a tag or a language's name states, or else the likeliest."""
    tag = lang if code_of_tag(lang) else code_of_tag(language_code(lang))
    return langcodes.Language.get(tag).maximize().script if tag else None


@lru_cache(maxsize=1024)
def stated_script(tag: str) -> str | None:
    """Return the script that a tag names. For Chinese, a region names one too."""
    if not code_of_tag(tag):
        return None
    language = langcodes.Language.get(tag)
    script = usual_script(tag) if language.territory and code_of_tag(tag) == "zh" else language.script
    return _WHOLE_SCRIPTS.get(script or "", script)


def scripts_differ(one: str, other: str) -> bool:
    """Return whether both tags state a script, and not the same."""
    return len({stated_script(one), stated_script(other)} - {None}) > 1


def codes_for(lang: str, codes: Sequence[str]) -> list[str]:
    """Return those of a model's own codes that fit a language best, such as `deu_Latn` or `<2de>` for `de`."""
    bare = {code: _bare(code) for code in codes}
    if exact := [code for code in codes if lang.lower() in (code.lower(), bare[code].lower())]:
        return exact
    related = [code for code in _of_language(lang, codes) if not scripts_differ(lang, bare[code])]
    usual = _WHOLE_SCRIPTS.get(usual_script(lang) or "", usual_script(lang))
    return [code for code in related if stated_script(bare[code]) in (None, usual)] or related


def code_for(lang: str, codes: Sequence[str], noun: str, in_any_script: bool = False) -> str:
    """Return the one of a model's codes that fits a language, or refuse if there is none or more than one.

    Messages call a code `noun`. With `in_any_script`, another script serves if there is no better.
    """
    fitting = codes_for(lang, codes)
    if not fitting and in_any_script:
        fitting = _of_language(lang, codes)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise UserError(f"this model has more than one {noun} for {lang}: name one of {', '.join(fitting)}")
    near = _of_language(lang, codes) or difflib.get_close_matches(lang, codes, 5, cutoff=0)
    raise UserError(f"this model has no {noun} for {lang}. The nearest of its {len(codes)} are {', '.join(near)}")


def _bare(code: str) -> str:
    """Return a model's code without the marks around it: `de` for `<2de>` and `__de__`."""
    return re.sub(r"^[\W_]+2?|[\W_]+$", "", code)


def _of_language(lang: str, codes: Sequence[str]) -> list[str]:
    """Return the codes of this very language, or else of the varieties that it covers, as `ps` does `pbt`."""
    wanted = language_code(lang)
    languages = {code: code_of_tag(_bare(code)) for code in codes}
    for accepted in (wanted, _MAIN_VARIETIES.get(wanted)):
        if matching := [code for code in codes if accepted and languages[code] == accepted]:
            return matching
    return [code for code in codes if MACROLANGUAGES.get(languages[code] or "") == wanted]
