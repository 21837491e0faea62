"""Translating sentences: once, and then again in another way for each that has come out wrong."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from manyheads.data.corpora.text import single_spaced
from manyheads.data.prepare.term_marks import with_terms
from manyheads.documents.drafts import Draft, Drafter
from manyheads.documents.faults import has_other_numbers, is_untranslated
from manyheads.documents.glossary import Glossary
from manyheads.documents.labels import translate_labels
from manyheads.documents.passages import Code, Part
from manyheads.documents.placement import NoRoom, with_marks
from manyheads.documents.sentences import Layout, Sentence, in_pieces, ordered_codes, with_spaces_between
from manyheads.documents.terms import enforce_terms

_LOOP = re.compile(r"(\S.{1,79}?)\1{3}")  # some characters four times running
_BANNED_REPEAT = 3  # tokens, in the second try at a sentence that looped
_FEWEST_ALTERNATIVES = 4


@dataclass(frozen=True)
class Attempts:
    """The steps by which each draft gets a translation that has all its codes and terms."""

    drafter: Drafter
    glossary: Glossary
    marks_terms: bool  # whether the model was trained with terms marked in its sources

    def finish(self, drafts: Sequence[Draft], is_quiet: bool = False) -> None:
        """Translate the drafts, and give each its `parts` and its `faults`."""
        self._translate(drafts, self.drafter, is_quiet)
        self._end_loops(drafts)
        self._choose_sound_ones([draft for draft in drafts if not draft.is_sound(draft.text)])

        lost = [draft for draft in drafts if not draft.sentence.has_each_stand_in(draft.text)]
        for draft in lost:  # the alignment will place them, as it does tags
            draft.sentence = Sentence.of(draft.sentence.parts, has_stand_ins=False)
            draft.faults.add("placeholders")
        self._translate(lost, self.drafter)

        disordered = [draft for draft in drafts if not draft.sentence.keeps_order(draft.text)]
        self._translate_in_pieces(disordered, at_every_code=False)
        whole = [draft for draft in drafts if not draft.pieces]
        translate_labels([draft for draft in whole if not self.glossary.uses(draft.sentence.text)], self.drafter)
        enforce_terms(whole, self.glossary, self.drafter)
        self.drafter.align([draft for draft in whole if draft.sentence.marks and draft.text])
        self._translate_in_pieces([draft for draft in whole if not _takes_its_codes(draft)], at_every_code=True)

    def _sources(self, drafts: Sequence[Draft]) -> list[str]:
        """Return the text that the model is given for each draft."""
        sources = []
        for draft in drafts:
            uses = self.glossary.uses(draft.sentence.text) if self.marks_terms else []
            sources.append(with_terms(draft.sentence.text, dict.fromkeys(use.translations[0] for use in uses)))
        return sources

    def _translate(self, drafts: Sequence[Draft], drafter: Drafter, is_quiet: bool = True) -> None:
        """Give each draft the model's best translation."""
        for draft, (best,) in zip(
            drafts, drafter.translations(drafts, self._sources(drafts), 1, is_quiet), strict=True
        ):
            draft.take(best)

    def _end_loops(self, drafts: Sequence[Draft]) -> None:
        """Translate again, with a ban on repeats, each sentence whose translation loops though it does not."""
        decode = self.drafter.decode
        unrepeated = decode.model_copy(update={"no_repeat_ngram": decode.no_repeat_ngram or _BANNED_REPEAT})
        looped = [draft for draft in drafts if _loops(draft.text) and not _loops(draft.sentence.text)]
        self._translate(looped, replace(self.drafter, decode=unrepeated))

    def _choose_sound_ones(self, drafts: Sequence[Draft]) -> None:
        """Give each draft the best of a beam of translations that has its stand-ins as it must, if there is one."""
        beam = max(self.drafter.decode.beam, _FEWEST_ALTERNATIVES)
        drafter = replace(self.drafter, decode=self.drafter.decode.searching(beam))
        for draft, candidates in zip(drafts, drafter.translations(drafts, self._sources(drafts), beam), strict=True):
            sound = [each for each in candidates if draft.is_sound(each.text) and not _loops(each.text)]
            if sound:
                draft.take(sound[0])

    def _translate_in_pieces(self, drafts: Sequence[Draft], at_every_code: bool) -> None:
        """Translate each sentence as several, between which its codes stay as they were. That is clumsy, but safe."""
        layouts = [in_pieces(draft.sentence.parts, at_every_code) for draft in drafts]
        for draft, layout in zip(drafts, layouts, strict=True):
            draft.pieces = drafts_of(layout, draft.line, draft.prefix)
            draft.faults.add("placeholders")
        if drafts:
            self.finish([piece for draft in drafts for piece in draft.pieces], is_quiet=True)
        for draft, layout in zip(drafts, layouts, strict=True):
            draft.parts = assembled(layout, draft.pieces)
            draft.faults.update(*(piece.faults for piece in draft.pieces))


def drafts_of(layout: Layout, line: int, prefix: str) -> list[Draft]:
    """Return a new draft for each sentence of a layout."""
    return [Draft(item, line, prefix) for item in layout if isinstance(item, Sentence)]


def assembled(layout: Layout, drafts: Sequence[Draft]) -> list[Part]:
    """Return a layout's parts, with those of a finished draft in place of each sentence."""
    remaining = iter(drafts)
    return with_spaces_between(next(remaining).parts if isinstance(item, Sentence) else item for item in layout)


def _takes_its_codes(draft: Draft) -> bool:
    """Put a draft's codes into its translation, and note its faults. Return False if they do not all fit."""
    sentence = draft.sentence
    if not draft.text or draft.text == single_spaced(sentence.text):
        parts = list(sentence.parts)
    elif sentence.marks and draft.alignment:
        try:
            parts = with_marks(sentence, draft.text, draft.alignment)
        except NoRoom:
            return False
    else:
        parts = sentence.filled(draft.text)
    has_each_code = sum(isinstance(part, Code) for part in parts) == sum(
        isinstance(part, Code) for part in sentence.parts
    )
    if not has_each_code or ordered_codes(parts) != ordered_codes(sentence.parts):
        return False
    draft.parts = parts
    if not draft.text or is_untranslated(sentence.text, draft.text):
        draft.faults.add("untranslated")
    elif has_other_numbers(sentence.text, draft.text):
        draft.faults.add("numbers")
    return True


def _loops(text: str) -> bool:
    """Return whether a text has something other than digits four times running, over 12 characters or more."""
    return any(len(match[0]) >= 12 and not match[1].isdigit() for match in _LOOP.finditer(f"{text} "))
