"""Language tags, however they are spelt."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache

import langcodes

from manyheads.errors import UserError


@lru_cache(maxsize=1024)
def code_of_tag(tag: str) -> str | None:
    """`zh` for `zh-CN`, `zho_Hans` and `cmn`. None if this is not a language tag."""
    with suppress(ValueError):
        language = langcodes.Language.get(tag).prefer_macrolanguage()
        if language.language and langcodes.Language.make(language.language).is_valid():
            return language.language
    return None


def language_code(tag_or_name: str) -> str:
    """As `code_of_tag`, and for names such as `Chinese` too. What is neither stands for itself."""
    with suppress(LookupError):
        return code_of_tag(tag_or_name) or code_of_tag(str(langcodes.find(tag_or_name))) or ""
    return tag_or_name.lower()


def languages_named(name: str, other: str, expected: Collection[str]) -> set[str]:
    """By the words of a file's name that its partner's lacks: `de` for `train.de-en.de` beside `train.de-en.en`.

    A word of three letters counts only if it is an expected language, since `src`, `dev` and `tok` are codes too.
    """
    own, others = (Counter(re.findall(r"[^\W_]+", text.lower())) for text in (name, other))
    codes = {word: code_of_tag(word) for word in own - others if word.isalpha()}
    return {code for word, code in codes.items() if code and (len(word) == 2 or code in expected)}


@lru_cache(maxsize=1024)
def language_words(lang: str) -> frozenset[str]:
    """The words that may stand for a language at the head of a column: its tag, and its English and own names."""
    names = [lang]
    if code := code_of_tag(language_code(lang)):
        language = langcodes.Language.get(code)
        names += [code, language.display_name(), language.autonym()]
    return frozenset(" ".join(names).casefold().split())


def code_for(lang: str, codes: Sequence[str], noun: str) -> str:
    """Of a model's own, such as `deu_Latn`, `de_DE`, `__de__`, `>>deu<<` or `<2de>`, the one for this language."""
    bare = {code: re.sub(r"^[\W_]+2?|[\W_]+$", "", code) for code in codes}
    found = [code for code in codes if lang.lower() in (code.lower(), bare[code].lower())] or [
        code for code in codes if code_of_tag(bare[code]) == language_code(lang) and _has_script_of(lang, bare[code])
    ]
    if len(found) == 1:
        return found[0]
    if found:
        raise UserError(f"this model has more than one {noun} for {lang}: name one of {', '.join(found)}")
    near = [code for code in codes if code_of_tag(bare[code]) == language_code(lang)]
    near = near or difflib.get_close_matches(lang, codes, 5, cutoff=0)
    raise UserError(f"this model has no {noun} for {lang}. The nearest of its {len(codes)} are {', '.join(near)}")


def _has_script_of(lang: str, code: str) -> bool:
    """A code that names no script has any."""
    wanted = langcodes.Language.get(lang if code_of_tag(lang) else language_code(lang)).maximize().script
    return langcodes.Language.get(code).script in (None, wanted)
