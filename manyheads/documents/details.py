"""All that is known of one translation, as `translate --json` gives it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from manyheads.config.decode import DecodeConfig
from manyheads.data.corpora.stems import word_spans
from manyheads.data.links import Link
from manyheads.decoding.ensemble import Ensemble
from manyheads.documents.drafts import Draft, Drafter
from manyheads.documents.faults import has_other_numbers, is_untranslated
from manyheads.documents.passages import as_plain_text
from manyheads.documents.sentences import Sentence

_DECIMALS = 4


class Details(NamedTuple):
    """A translation with its scores, its word alignment and its faults. A placeholder is a word, and a tag is none."""

    source: str
    translation: str
    score: float  # the mean over its sentences of the log-probability over the length penalty
    source_words: list[str]
    words: list[str]
    word_scores: list[float]  # the log-probability of each of `words`
    alignment: list[Link]  # indices from 0 into `source_words` and into `words`
    faults: list[str]


def details_of(
    source: str, translation: str, drafts: Sequence[Draft], faults: list[str], shown: Callable[[str], str] = str
) -> Details:
    """Return the details of a text from its aligned drafts. `shown` gives a word as its file has it."""
    source_words: list[str] = []
    words: list[str] = []
    scores = []
    links = []
    translated = [draft for draft in drafts if draft.text and draft.alignment]
    for draft in translated:
        assert draft.alignment
        links += [(len(source_words) + one, len(words) + other) for one, other in draft.alignment.links()]
        scores += [round(score, _DECIMALS) for score in draft.alignment.scores.tolist()]
        for text, so_far in ((draft.sentence.text, source_words), (draft.text, words)):
            so_far += [shown(as_plain_text(draft.sentence.filled(text[slice(*span)]))) for span in word_spans(text)]
    score = sum(draft.score for draft in translated) / max(len(translated), 1)
    return Details(source, translation, round(score, _DECIMALS), source_words, words, scores, links, faults)


def details_as_is(
    model: Ensemble, decode: DecodeConfig, lines: Sequence[str], sources: Sequence[str], first_line: int = 1
) -> list[Details]:
    """Translate each line whole, with all that it holds, and return its details. `sources` have their prefixes."""
    drafts = [
        Draft(Sentence.of([line]), number, source.removesuffix(line).strip())
        for number, (line, source) in enumerate(zip(lines, sources, strict=True), first_line)
    ]
    for draft, (best,) in zip(drafts, model.translate(sources, decode, 1, first_line), strict=True):
        draft.take(best)
    Drafter(model, decode, range(first_line, first_line + len(lines))).align([draft for draft in drafts if draft.text])
    return [
        details_of(line, draft.text, [draft], faults_as_is(line, draft.text))
        for line, draft in zip(lines, drafts, strict=True)
    ]


def faults_as_is(source: str, translation: str) -> list[str]:
    """Return the faults of a line that was translated as it is."""
    if is_untranslated(source, translation):
        return ["untranslated"]
    return ["numbers"] if has_other_numbers(source, translation) else []
