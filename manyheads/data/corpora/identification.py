"""Which language a text is in, by py3langid."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from manyheads.data.corpora.languages import language_code, languages_named

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 300  # of each row
_FEWEST_CHARACTERS = 200  # on a side, for a verdict on a corpus
# py3langid cannot tell the members of each group apart, and knows Serbian mostly in Cyrillic.
_ALIKE = ({"sr", "hr", "bs", "sh", "cnr"}, {"no", "nb", "nn"}, {"ms", "id"})


@cache
def identifier() -> Any:
    """Return py3langid's `LanguageIdentifier`, which is loaded once."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


@cache
def labels_for(lang: str) -> frozenset[str]:
    """Return py3langid's labels that text in this language may get. There are none if it does not know the language."""
    code = language_code(lang)
    codes = next((group for group in _ALIKE if code in group), {code})
    return frozenset(label for label, _ in identifier().rank("") if language_code(label) in codes)


def contradiction(rows: Sequence[Sequence[str]], langs: tuple[str, str], names: Sequence[str]) -> str | None:
    """Say how the first rows, or else the names of the two files, contradict these languages, if they do."""
    texts = [" ".join(row[side][:_SAMPLE_CHARACTERS] for row in rows[:_SAMPLE_ROWS]) for side in (0, 1)]
    scores = [dict(identifier().rank(text)) for text in texts]

    def score(side: int, lang: str) -> float:
        return max((scores[side][label] for label in labels_for(lang)), default=-float("inf"))

    def is_in(side: int, lang: str) -> bool:
        return score(side, lang) == max(scores[side].values())

    if min(map(len, texts)) < _FEWEST_CHARACTERS:
        return None
    # One side must be just what the other should be. It may be that py3langid does not know the other's language.
    leans_wrong = all(score(side, langs[1 - side]) > score(side, langs[side]) for side in (0, 1))
    knows_both = all(map(labels_for, langs))
    for side in (0, 1):
        if is_in(side, langs[1 - side]) and (leans_wrong or not (knows_both or is_in(1 - side, langs[1 - side]))):
            return "its text runs the other way"
    if not names:
        return None
    for side in (0, 1):
        named = languages_named(names[side], names[1 - side], [language_code(lang) for lang in langs])
        if is_in(side, langs[side]):
            continue
        for lang in sorted(named):
            if is_in(side, lang):
                return f"the name and the text of {names[side]} both say {lang}"
    return None
