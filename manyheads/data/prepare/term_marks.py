"""Terms marked in a source: words of the translation, in any of their forms, which the model learns to inflect.

They follow the source, as in Jon et al. (2021), so neither a glossary nor an alignment is needed to train with them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from manyheads.data.corpora.stems import stemmer, word_spans

TERM_MARK = "||"  # most vocabularies can spell it, and text seldom has it
_MOST_TERMS = 3
_LONGER_TERMS = 0.25  # the share of terms that have a second word
_WORD_CHARACTERS = 3  # in a script without spaces


def with_terms(source: str, terms: Iterable[str]) -> str:
    """Return the source followed by each of these terms of the target language, behind a mark."""
    return f" {TERM_MARK} ".join([source, *terms])


class TermSampler:
    """A chooser of made-up terms from targets. It prefers rare words, as a glossary does."""

    def __init__(self, targets: Sequence[str], lang: str | None) -> None:
        """Gather the forms that each word has in these targets."""
        self._stem = stemmer(lang)
        self._forms: dict[str, list[str]] = defaultdict(list)
        for target in targets:
            for start, stop in word_spans(target):
                self._forms[self._stem(target[start:stop])].append(target[start:stop])

    def marked(self, source: str, target: str, rng: np.random.Generator) -> str:
        """Return the source with a few of the target's words marked after it, in a random order."""
        spans = word_spans(target)
        places = [place for place, (start, _) in enumerate(spans) if target[start].isalpha()]
        if not places:
            return source
        rarities = np.array([len(self._forms_of(target[slice(*spans[place])])) ** -0.5 for place in places])
        count = min(int(rng.integers(_MOST_TERMS)) + 1, len(places))
        firsts = rng.choice(places, count, replace=False, p=rarities / rarities.sum())
        return with_terms(source, (self._term(target, spans[first:], rng) for first in firsts))

    def _forms_of(self, word: str) -> list[str]:
        return self._forms[self._stem(word)]

    def _term(self, target: str, spans: list[tuple[int, int]], rng: np.random.Generator) -> str:
        """Return a term that begins with the first of these words, each of its words in a random form."""
        size = 2 if rng.random() < _LONGER_TERMS else 1
        if spans[0][1] - spans[0][0] == 1:
            size *= int(rng.integers(_WORD_CHARACTERS)) + 1
        term = ""
        done = spans[0][0]
        for start, stop in spans[:size]:
            if not target[start].isalnum():
                break
            forms = self._forms_of(target[start:stop])
            term += target[done:start] + forms[rng.integers(len(forms))]
            done = stop
        return term
