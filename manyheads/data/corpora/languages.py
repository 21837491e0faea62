"""Language tags, however they are spelt."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

import langcodes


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
