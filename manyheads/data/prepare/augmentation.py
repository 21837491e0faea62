"""Further pairs that teach a model what clean corpora do not: other case, typos, and strings to be copied."""

import string
from collections.abc import Callable, Iterator

import numpy as np

from manyheads.config.data import AugmentConfig
from manyheads.data.prepare.shuffle import Pair

Rng = np.random.Generator


def augmented(pairs: list[Pair], rates: AugmentConfig, seed: tuple[int, int]) -> list[Pair]:
    """The pairs, and then a changed copy of a share of them for each kind."""

    def copies(change: Callable[[str, str, Rng], tuple[str, str]], rate: float) -> Iterator[Pair]:
        for number in np.flatnonzero(rng.random(len(pairs)) < rate):
            pair = pairs[number]
            source, target = change(pair.source, pair.target, rng)
            yield pair._replace(source=source, target=target)

    rng, kinds = (
        np.random.default_rng(seed),
        {_recased: rates.case, _mistyped: rates.typos, _with_a_string: rates.copies},
    )
    return [*pairs, *(pair for change, rate in kinds.items() for pair in copies(change, rate))]


def _recased(source: str, target: str, rng: Rng) -> tuple[str, str]:
    """Capitals are answered in capitals, and a source with none or too many in the right case."""
    return [(source.upper(), target.upper()), (source.lower(), target), (source.title(), target)][rng.integers(3)]


def _mistyped(source: str, target: str, rng: Rng) -> tuple[str, str]:
    """A letter is left out, doubled or swapped with the next. Digits stay, since the target has them too."""
    if not (places := [n for n in range(len(source) - 1) if source[n : n + 2].isalpha()]):
        return source, target
    at = rng.choice(places)
    one, other = source[at], source[at + 1]
    return source[:at] + [other, one + one + other, other + one][rng.integers(3)] + source[at + 2 :], target


def _with_a_string(source: str, target: str, rng: Rng) -> tuple[str, str]:
    """The same one at about the same place in both, such as a name, a code, or what stands in for a URL."""
    letters = "".join(rng.choice(list(string.ascii_letters + string.digits), rng.integers(3, 10)))
    text, share = (
        [f"X{rng.integers(1, 10)}", letters, f"@{letters}", str(rng.integers(10**6))][rng.integers(4)],
        rng.random(),
    )
    source_words, target_words = source.split(), target.split()
    for words in (source_words, target_words):
        words.insert(round(share * len(words)), text)
    return " ".join(source_words), " ".join(target_words)
