"""A small English-German corpus made from a grammar, for trying the trainer with no download.

To translate it, a model must learn German gender, three cases with their adjective endings, and word order:
the verb comes second after a fronted adverb, a participle closes its clause, and so does the verb after "weil".
"""

import functools
import random
from typing import NamedTuple

_SIZES = {"test": 300, "valid": 200, "train": 20_000}
_NOMINATIVE, _ACCUSATIVE, _DATIVE = range(3)


class _Words(NamedTuple):
    """A phrase in both languages."""

    english: str
    german: str


def _table(text: str) -> list[list[str]]:
    """Return the words of each entry, where commas part the entries."""
    return [entry.split() for entry in text.split(",")]


_BEINGS = _table(
    "dog Hund m, man Mann m, teacher Lehrer m, bird Vogel m, king König m, woman Frau f, cat Katze f, "
    "queen Königin f, mouse Maus f, sister Schwester f, child Kind n, horse Pferd n, girl Mädchen n, sheep Schaf n"
)
_THINGS = _table(
    "ball Ball m, letter Brief m, key Schlüssel m, flower Blume f, bag Tasche f, lamp Lampe f, "
    "book Buch n, picture Bild n, boat Boot n"
)
_PLACES = _table("garden Garten m, forest Wald m, city Stadt f, kitchen Küche f, house Haus n, village Dorf n")
_ADJECTIVES = _table("small klein, big groß, young jung, beautiful schön, strange seltsam, white weiß, good gut")
_ADVERBS = _table("today heute, now jetzt, sometimes manchmal, here hier")
# English present and participle, German present and participle, then the objects: a case and a kind of noun.
_VERBS = [
    ("sees", "seen", "sieht", "gesehen", [(_ACCUSATIVE, _BEINGS + _THINGS)]),
    ("finds", "found", "findet", "gefunden", [(_ACCUSATIVE, _BEINGS + _THINGS)]),
    ("paints", "painted", "malt", "gemalt", [(_ACCUSATIVE, _BEINGS + _THINGS)]),
    ("buys", "bought", "kauft", "gekauft", [(_ACCUSATIVE, _THINGS)]),
    ("helps", "helped", "hilft", "geholfen", [(_DATIVE, _BEINGS)]),
    ("thanks", "thanked", "dankt", "gedankt", [(_DATIVE, _BEINGS)]),
    ("gives", "given", "gibt", "gegeben", [(_DATIVE, _BEINGS), (_ACCUSATIVE, _THINGS)]),
    ("shows", "shown", "zeigt", "gezeigt", [(_DATIVE, _BEINGS), (_ACCUSATIVE, _THINGS)]),
]
# By English article and gender: the German article and the adjective's ending, in each case.
_DECLENSION = {
    ("the", "m"): _table("der e, den en, dem en"),
    ("the", "f"): _table("die e, die e, der en"),
    ("the", "n"): _table("das e, das e, dem en"),
    ("a", "m"): _table("ein er, einen en, einem en"),
    ("a", "f"): _table("eine e, eine e, einer en"),
    ("a", "n"): _table("ein es, ein es, einem en"),
}


def _noun_phrase(rng: random.Random, nouns: list[list[str]], case: int) -> _Words:
    """Draw one of the nouns with an article, and perhaps an adjective. The German is declined in this case."""
    english, german, gender = rng.choice(nouns)
    article = rng.choice(["the", "a"])
    german_article, ending = _DECLENSION[article, gender][case]
    if rng.random() < 0.35:
        adjective, stem = rng.choice(_ADJECTIVES)
        english = f"{adjective} {english}"
        german = f"{stem}{ending} {german}"
    return _Words(f"{article} {english}", f"{german_article} {german}")


def _clause(rng: random.Random, german_order: str) -> _Words:
    """Draw a clause. `german_order` is a template that places its German `subject`, `verb` and `rest`."""
    subject = _noun_phrase(rng, _BEINGS, _NOMINATIVE)
    present, participle, german_present, german_participle, takes = rng.choice(_VERBS)
    objects = [_noun_phrase(rng, nouns, case) for case, nouns in takes]
    if rng.random() < 0.2:
        place = _noun_phrase(rng, _PLACES, _DATIVE)
        objects.append(_Words(f"in {place.english}", f"in {place.german}".replace("in dem", "im")))
    english_rest, german_rest = (" ".join(side) for side in zip(*objects, strict=True))
    if rng.random() < 0.35:
        present = f"has {participle}"
        german_present = "hat"
        german_rest = f"{german_rest} {german_participle}"
    german = german_order.format(subject=subject.german, verb=german_present, rest=german_rest)
    return _Words(f"{subject.english} {present} {english_rest}", german)


def _sentence(rng: random.Random) -> tuple[str, str]:
    """Draw an English sentence and its German translation."""
    if rng.random() < 0.3:
        adverb, german_adverb = rng.choice(_ADVERBS)
        english, german = _clause(rng, "{verb} {subject} {rest}")
        english = f"{adverb} {english}"
        german = f"{german_adverb} {german}"
    else:
        english, german = _clause(rng, "{subject} {verb} {rest}")
    if rng.random() < 0.2:
        reason = _clause(rng, "{subject} {rest} {verb}")
        english = f"{english} because {reason.english}"
        german = f"{german}, weil {reason.german}"
    return f"{english[0].upper()}{english[1:]}.", f"{german[0].upper()}{german[1:]}."


@functools.cache
def synthetic_corpus() -> dict[str, list[tuple[str, str]]]:
    """Return the English-German pairs of `train`, `valid` and `test`. No sentence is in the corpus twice."""
    rng = random.Random(2017)
    distinct: dict[str, str] = {}
    while len(distinct) < sum(_SIZES.values()):
        english, german = _sentence(rng)
        distinct.setdefault(english, german)
    pairs = list(distinct.items())
    rng.shuffle(pairs)  # short sentences run out first, so the order of drawing is not neutral
    return {split: [pairs.pop() for _ in range(size)] for split, size in _SIZES.items()}
