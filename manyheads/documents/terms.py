"""Getting a glossary's terms into the translations that lack them, by ever firmer means."""

from collections.abc import Iterable, Sequence

from manyheads.data.corpora.stems import word_spans
from manyheads.decoding.alignment import Alignment
from manyheads.decoding.ensemble import Translation
from manyheads.documents.drafts import Draft, Drafter
from manyheads.documents.glossary import Glossary, Use, as_it_begins
from manyheads.documents.placement import span_aligned_to
from manyheads.documents.sentences import edited, free_names, stand_ins_in

_Edit = tuple[int, int, str]  # the start and the stop of some characters, and what is to replace them


def enforce_terms(drafts: Sequence[Draft], glossary: Glossary, drafter: Drafter) -> None:
    """Change each draft that lacks the translation of one of its terms, until it has them all.

    A term that the model has got right by itself keeps the model's grammar.
    """
    uses = {draft: glossary.uses(draft.sentence.text) for draft in drafts if draft.text}
    for attempt in (_with_terms_in_source, _with_stand_ins, _by_alignment):
        unmet = {draft: glossary.unmet(of_draft, draft.text) for draft, of_draft in uses.items()}
        unmet = {draft: of_draft for draft, of_draft in unmet.items() if of_draft}
        for draft, translation in zip(unmet, attempt(unmet, drafter), strict=True):
            has_gained = len(glossary.unmet(uses[draft], translation.text)) < len(unmet[draft])
            if has_gained and draft.is_sound(translation.text):
                draft.take(translation)
        uses = {draft: uses[draft] for draft in unmet}
    for draft in uses:  # no model has placed or inflected these
        draft.faults.add("terms")


def _with_terms_in_source(unmet: dict[Draft, list[Use]], drafter: Drafter) -> list[Translation]:
    """Translate with each term's translation in its place. Most models copy a foreign word, and many inflect it."""
    sources = [
        _with_terms(draft.sentence.text, [(*use[:2], use.translations[0]) for use in uses], draft)
        for draft, uses in unmet.items()
    ]
    return [best for (best,) in drafter.translations(list(unmet), sources)]


def _with_stand_ins(unmet: dict[Draft, list[Use]], drafter: Drafter) -> list[Translation]:
    """Translate with a stand-in for each term, and then put the term's translation in its place."""
    named = [dict(zip(free_names(draft.sentence.text), uses, strict=False)) for draft, uses in unmet.items()]
    sources = [
        edited(draft.sentence.text, [(use.start, use.stop, name) for name, use in by_name.items()])
        for draft, by_name in zip(unmet, named, strict=True)
    ]
    results = []
    for draft, by_name, ((text, score),) in zip(unmet, named, drafter.translations(list(unmet), sources), strict=True):
        spans = (span for span in word_spans(text) if text[slice(*span)] in by_name)
        edits = [(start, stop, by_name[text[start:stop]].translations[0]) for start, stop in spans]
        filled = _with_terms(text, edits, draft)
        is_whole = len(edits) == len(by_name) and by_name.keys().isdisjoint(stand_ins_in(filled))
        results.append(Translation(filled if is_whole else "", score))
    return results


def _by_alignment(unmet: dict[Draft, list[Use]], drafter: Drafter) -> list[Translation]:
    """Replace the words that the model wrote for each term."""
    results = []
    for (draft, uses), alignment in zip(unmet.items(), drafter.align(list(unmet)), strict=True):
        edits: list[_Edit] = []
        for start, stop, term in sorted(_aligned_edit(draft, use, alignment) for use in uses):
            done = edits[-1][1] if edits else 0
            if start < done:  # another term has these words
                edits.append((done, done, f" {term}"))
            elif stand_ins_in(draft.text[start:stop]):
                edits.append((start, start, f"{term} "))
            else:
                edits.append((start, stop, term))
        results.append(Translation(_with_terms(draft.text, edits, draft), draft.score))
    return results


def _aligned_edit(draft: Draft, use: Use, alignment: Alignment) -> _Edit:
    """Return the characters of a draft's translation that are aligned to a term, and the term's translation."""
    within = [
        index for index, (start, _) in enumerate(word_spans(draft.sentence.text)) if use.start <= start < use.stop
    ]
    run = span_aligned_to(range(within[0], within[-1] + 1), alignment)
    words = word_spans(draft.text)
    return words[run.start][0], words[run.stop - 1][1], use.translations[0]


def _with_terms(text: str, edits: Iterable[_Edit], draft: Draft) -> str:
    """Return the text with terms in place of some of its characters. One that begins the sentence gets its capital."""
    first_letter = next((index for index, character in enumerate(text) if character.isalnum()), 0)
    source = draft.sentence.text
    return edited(
        text,
        [(start, stop, as_it_begins(term, source) if start <= first_letter else term) for start, stop, term in edits],
    )
