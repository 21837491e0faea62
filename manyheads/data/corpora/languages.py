"""Language tags, however they are spelt."""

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


@lru_cache(maxsize=1024)
def language_words(lang: str) -> frozenset[str]:
    """The words that may stand for a language at the head of a column: its tag, and its English and own names."""
    names = [lang]
    if code := code_of_tag(language_code(lang)):
        language = langcodes.Language.get(code)
        names += [code, language.display_name(), language.autonym()]
    return frozenset(" ".join(names).casefold().split())
