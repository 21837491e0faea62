"""Further pairs that teach a model what clean corpora do not: other case, typos, strings to copy, and terms."""

import string
from collections.abc import Callable

import numpy as np

from manyheads.data.corpora.corpus import Corpus
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.prepare.term_marks import TermSampler

Rng = np.random.Generator
_Change = Callable[[str, str, Rng], tuple[str, str]]  # of a source and its target


def augmented(pairs: list[Pair], corpus: Corpus, seed: tuple[int, int]) -> list[Pair]:
    """Return some pairs of a corpus, followed by a changed copy of a random share for each kind of augmentation."""
    rates = corpus.data.augment
    rng = np.random.default_rng(seed)
    changes: list[tuple[_Change, float]] = [
        (_recased, rates.case),
        (_mistyped, rates.typos),
        (_with_a_string, rates.copies),
    ]
    if rates.terms:
        sampler = TermSampler([pair.target for pair in pairs], corpus.languages[1])
        changes.append((lambda source, target, rng: (sampler.marked(source, target, rng), target), rates.terms))
    copies = []
    for change, rate in changes:
        for number in np.flatnonzero(rng.random(len(pairs)) < rate):
            pair = pairs[number]
            source, target = change(pair.source, pair.target, rng)
            loses_links = corpus.has_links and change is _with_a_string  # which moves the words
            copies.append(pair._replace(source=source, target=target, further=() if loses_links else pair.further))
    return [*pairs, *copies]


def _recased(source: str, target: str, rng: Rng) -> tuple[str, str]:
    """Return the pair with its source in upper, lower or title case, at random.

    Capitals are answered in capitals, and a source with none or too many in the right case.
    """
    variants = [(source.upper(), target.upper()), (source.lower(), target), (source.title(), target)]
    return variants[rng.integers(3)]


def _mistyped(source: str, target: str, rng: Rng) -> tuple[str, str]:
    """Return the pair with one typo in its source.

    A letter is left out, doubled or swapped with the next. Digits stay, since the target has them too.
    """
    if not (places := [n for n in range(len(source) - 1) if source[n : n + 2].isalpha()]):
        return source, target
    at = rng.choice(places)
    one = source[at]
    other = source[at + 1]
    typos = [other, one + one + other, other + one]
    return source[:at] + typos[rng.integers(3)] + source[at + 2 :], target


def _with_a_string(source: str, target: str, rng: Rng) -> tuple[str, str]:
    """Return the pair with the same random string inserted at about the same place in both sides.

    It is like a name, a code, or what stands in for a URL.
    """
    letters = "".join(rng.choice(list(string.ascii_letters + string.digits), rng.integers(3, 10)))
    texts = [f"X{rng.integers(1, 10)}", letters, f"@{letters}", str(rng.integers(10**6))]
    text = texts[rng.integers(4)]
    share = rng.random()
    source_words = source.split()
    target_words = target.split()
    for words in (source_words, target_words):
        words.insert(round(share * len(words)), text)
    return " ".join(source_words), " ".join(target_words)
