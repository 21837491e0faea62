"""A sentence on its way through a model, and the model as each later attempt asks it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from manyheads.config.decode import DecodeConfig
from manyheads.data.context import Earlier
from manyheads.data.corpora.stems import word_spans
from manyheads.data.corpora.text import single_spaced
from manyheads.data.tokenizers.base import with_prefix
from manyheads.decoding.alignment import Alignment, Words, align
from manyheads.decoding.ensemble import Ensemble, Translation
from manyheads.documents.passages import SLOT_END, SLOT_START, Part
from manyheads.documents.sentences import Sentence

# A model that spells with bytes can write these, and no file can hold them.
_NOT_TEXT = re.compile(f"[\x00-\x1f\x7f-\x9f\ufeff\ufffe\uffff{SLOT_START}{SLOT_END}]")


@dataclass(eq=False)
class Draft:
    """One sentence, with its latest translation and what is known of that."""

    sentence: Sentence
    line: int
    prefix: str
    earlier: Earlier = ()  # its context
    text: str = ""  # as the model wrote it, with stand-ins
    score: float = 0.0
    faults: set[str] = field(default_factory=set)
    alignment: Alignment | None = None
    parts: list[Part] = field(default_factory=list)  # at last, the translation with its codes
    pieces: list["Draft"] = field(default_factory=list)  # that took its place, if it could not be translated whole

    def take(self, translation: Translation) -> None:
        """Make this the draft's translation."""
        self.text, self.score = translation
        self.alignment = None

    def is_sound(self, translation: str) -> bool:
        """Return whether a translation has words, and all the stand-ins in an order that they may have."""
        sentence = self.sentence
        return bool(translation) and sentence.has_each_stand_in(translation) and sentence.keeps_order(translation)


@dataclass(frozen=True)
class Drafter:
    """A model with its way to decode, and the lines of the input that its warnings speak of."""

    model: Ensemble
    decode: DecodeConfig
    lines: range

    def translations(
        self, drafts: Sequence[Draft], sources: Sequence[str], n_best: int = 1, is_quiet: bool = True
    ) -> list[list[Translation]]:
        """Return the `n_best` translations of a source for each draft, behind that draft's prefix."""
        if not drafts:
            return []
        owners = ([draft.line - self.lines.start for draft in drafts], len(self.lines))
        earlier = [draft.earlier for draft in drafts]
        model = replace(self.model, is_quiet=is_quiet or self.model.is_quiet, owners=owners, earlier=earlier)
        texts = [
            with_prefix(draft.prefix, single_spaced(source)) for draft, source in zip(drafts, sources, strict=True)
        ]
        lists = model.translate(texts, self.decode, n_best, self.lines.start)
        return [[Translation(single_spaced(_NOT_TEXT.sub(" ", text)), score) for text, score in some] for some in lists]

    def align(self, drafts: Sequence[Draft]) -> list[Alignment]:
        """Return each draft's alignment, which is worked out for those that have none yet."""
        new = [draft for draft in drafts if not draft.alignment]
        pairs = [(_words(draft.sentence.text).after(draft.prefix), _words(draft.text)) for draft in new]
        for draft, alignment in zip(new, align(self.model, pairs, self.decode), strict=True):
            draft.alignment = alignment
        return [draft.alignment for draft in drafts if draft.alignment]


def _words(text: str) -> Words:
    return Words(text, word_spans(text))
