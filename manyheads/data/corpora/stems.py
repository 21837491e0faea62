"""Words, and the stems by which two forms of one word are known."""

from collections.abc import Callable
from functools import cache, lru_cache

import regex
import snowballstemmer

from manyheads.data.corpora.languages import language_code, language_words
from manyheads.data.corpora.tokenised import UNSPACED

# In a script without spaces, each character counts as a word. So does each mark of punctuation.
_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[\w--[{UNSPACED}]]+|(?!\s)\X", regex.VERSION1)
_REMEMBERED_STEMS = 1 << 16

Span = tuple[int, int]  # the start and the stop of some characters


def word_spans(text: str) -> list[Span]:
    """Return where each word and each mark of punctuation lies in the text."""
    return [match.span() for match in _WORD.finditer(text)]


@cache
def stemmer(lang: str | None) -> Callable[[str], str]:
    """Return a function from a word to its stem in lower case. Without a stemmer for `lang`, that is the whole word."""
    code = language_code(lang) if lang else ""
    names = language_words("no" if code in ("nb", "nn") else code) if code else frozenset()
    known = [name for name in snowballstemmer.algorithms() if name in names]
    if not known:
        return str.casefold

    @lru_cache(_REMEMBERED_STEMS)
    def stem(word: str) -> str:
        return snowballstemmer.stemmer(known[0]).stemWord(word.lower())  # one stemmer cannot serve two threads

    return stem
