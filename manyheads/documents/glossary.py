"""Terms, and the translation that each must have: where a source uses one, and whether a translation honours it."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from manyheads.checkpoint.model_folder import Languages
from manyheads.data.corpora.languages import language_code
from manyheads.data.corpora.stems import stemmer, word_spans
from manyheads.data.corpora.text import single_spaced

_ALIKE = str.maketrans("\u2019\u02bc\u2018\u2010\u2011", "'''--")  # apostrophes and hyphens
_NO_PLURAL = {"good", "hi", "it", "mean", "new", "our", "your"}  # with an s, each is another word
_FEWEST_SHOUTED_WORDS = 3

_Key = tuple[str, ...]


class Use(NamedTuple):
    """A term in a source, with the translations that it may have, the preferred one first."""

    start: int
    stop: int
    translations: Sequence[str]


class _Term(NamedTuple):
    """A term's words, its translations, and whether its capitals must be in the text too."""

    words: list[str]
    translations: Sequence[str]
    has_meant_capitals: bool


class Glossary:
    """Terms of the source language, each with the translations that it may have.

    A term is found as whole words, in any of their forms. Of terms that overlap, the first and longest holds.
    """

    def __init__(self, terms: Mapping[str, str | Sequence[str]], languages: Languages = (None, None)) -> None:
        source_lang, self._target_lang = languages
        self._is_english = language_code(source_lang or "en") == "en"
        self._source_lang = None if self._is_english else source_lang  # English stems would join `board` and `boarding`
        self._terms: dict[_Key, list[_Term]] = defaultdict(list)
        # If every term has a capital, as in many spreadsheets, a capital says nothing.
        has_small_letters = any(term[:1].islower() for term in terms)
        for term, given in sorted(terms.items()):
            translations = [single_spaced(text) for text in ([given] if isinstance(given, str) else given)]
            words = _words(term)
            is_name = single_spaced(term) in translations
            entry = _Term(words, translations, has_small_letters or is_name)
            for form in self._forms(words):
                self._terms[self._key(form)].append(entry)
        self._beginnings = {key[:size] for key in self._terms for size in range(1, len(key) + 1)}
        self._count = len(terms)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return repr(dict(self._terms))

    def uses(self, source: str) -> list[Use]:
        """Return the terms in a source, from left to right."""
        spans = word_spans(source) if self._terms else []
        words = _words(source) if self._terms else []
        keys = self._key(words)
        is_shouted = source.isupper() and len(source.split()) >= _FEWEST_SHOUTED_WORDS
        uses = []
        start = 0
        while start < len(words):
            found = None
            stop = start + 1
            while stop <= len(words) and keys[start:stop] in self._beginnings:
                terms = [
                    term for term in self._terms.get(keys[start:stop], ()) if _fits(term, words[start:stop], is_shouted)
                ]
                if terms:
                    found = stop, max(terms, key=lambda term: (term.words == words[start:stop], term.words))
                stop += 1
            if found:
                uses.append(Use(spans[start][0], spans[found[0] - 1][1], found[1].translations))
            start = found[0] if found else start + 1
        return uses

    def unmet(self, uses: Sequence[Use], translation: str) -> list[Use]:
        """Return the uses of which a translation has no translation, in any form, as whole words."""
        words = _words(translation) if uses else []
        return [use for use in uses if not any(self._has(words, _words(wanted)) for wanted in use.translations)]

    def _has(self, words: list[str], wanted: list[str]) -> bool:
        """Return whether these words of a translation have the wanted ones in a row."""
        stem = stemmer(self._target_lang)
        return any(
            all(
                word.removesuffix("s") == other.removesuffix("s")
                if _has_inner_capital(other)
                else stem(word) == stem(other)
                for word, other in zip(words[start:], wanted, strict=False)
            )
            for start in range(len(words) - len(wanted) + 1)
        )

    def _key(self, words: Sequence[str]) -> _Key:
        """Return the form in which source words are compared."""
        return tuple(map(stemmer(self._source_lang), words))

    def _forms(self, words: list[str]) -> Iterator[list[str]]:
        """Yield a term's words, and in English also its plural."""
        yield words
        if not (self._is_english and words and len(words[-1]) > 1):
            return
        *first, last = words
        if last.endswith(("s", "x", "z", "ch", "sh")):
            yield [*first, f"{last}es"]
        elif last.endswith("y") and last[-2] not in "aeiou":
            yield [*first, f"{last[:-1]}ies"]
        elif last not in _NO_PLURAL:
            yield [*first, f"{last}s"]


def _words(text: str) -> list[str]:
    """Return a text's words and marks, with one spelling for those that are typed in several ways."""
    return [unicodedata.normalize("NFC", text[start:stop]).translate(_ALIKE) for start, stop in word_spans(text)]


def _has_inner_capital(word: str) -> bool:
    """Return whether a word is an acronym, or a name such as `iPhone`."""
    return any(map(str.isupper, word[1:]))


def _fits(term: _Term, words: Sequence[str], is_shouted: bool) -> bool:
    """Return whether these words, which are forms of a term's, have the capitals that it needs.

    In a sentence that `is_shouted`, all in capitals, `IT` is more likely a word than the acronym.
    """
    for own, word in zip(term.words, words, strict=True):
        if _has_inner_capital(own) and (not word.startswith(own) or (is_shouted and len(words) == 1 and len(own) < 3)):
            return False
        if term.has_meant_capitals and own[0].isupper() and not word[0].isupper():
            return False
    return True


def as_it_begins(term: str, source: str) -> str:
    """Return a term as it is written at the start of the translation of `source`: with a capital, if that has one."""
    is_plain = not _has_inner_capital(term.split()[0])
    return term[0].upper() + term[1:] if is_plain and not source[:1].islower() else term
