"""Tagged labels, such as the names of buttons and menus. Within a sentence, a model often takes one for a name."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from manyheads.data.corpora.stems import Span
from manyheads.documents.drafts import Draft, Drafter
from manyheads.documents.passages import Kind
from manyheads.documents.sentences import Sentence, edited, stand_ins_in

_MOST_WORDS = 8


def translate_labels(drafts: Sequence[Draft], drafter: Drafter) -> None:
    """Change each draft that has left words of a label as they were, if the model translates that label by itself.

    The sentence is translated again with the label's translation in its source, and most models copy that.
    """
    labels = [
        (draft, span, Draft(Sentence.of([draft.sentence.text[slice(*span)]]), draft.line, draft.prefix))
        for draft in drafts
        for span in _labels_in(draft.sentence)
        if _copied(draft.sentence.text[slice(*span)], draft.text)
    ]
    alone = [label for _, _, label in labels]
    translations = drafter.translations(alone, [label.sentence.text for label in alone])
    edits: dict[Draft, list[tuple[int, int, str]]] = {}
    for (draft, span, label), ((text, _),) in zip(labels, translations, strict=True):
        source = label.sentence.text
        is_a_label = 0 < len(text.split()) <= len(source.split()) + 1  # and not the clause that `Enter` may become
        if is_a_label and _copied(source, text) < _copied(source, draft.text):
            edits.setdefault(draft, []).append((*span, text))

    sources = [edited(draft.sentence.text, of_draft) for draft, of_draft in edits.items()]
    for draft, (best,) in zip(edits, drafter.translations(list(edits), sources), strict=True):
        source = draft.sentence.text
        if draft.is_sound(best.text) and _copied(source, best.text) < _copied(source, draft.text):
            draft.take(best)


def _labels_in(sentence: Sentence) -> Iterator[Span]:
    """Yield the text of each element that holds only a few words and begins with a capital."""
    for opening, closing in pairwise(mark for mark in sentence.marks if mark.kind is not Kind.SPACE):
        content = sentence.text[opening.place : closing.place]
        label = content.strip()
        is_element = (opening.kind, closing.kind) == (Kind.OPEN, Kind.CLOSE)
        if is_element and label[:1].isupper() and len(label.split()) <= _MOST_WORDS and not stand_ins_in(label):
            start = opening.place + content.index(label)
            yield start, start + len(label)


def _copied(source: str, translation: str) -> int:
    """Return how many of a source's words are in a translation as they were."""
    one, other = (set(re.findall(r"[^\W\d]{2,}", text.casefold())) for text in (source, translation))
    return len(one & other)
