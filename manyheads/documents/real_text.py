"""Translating passages: each segment a sentence at a time, and then each passage written out as its file has it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple, Self

import regex

from manyheads.checkpoint.model_folder import DecodingRequest, ModelDescription
from manyheads.config.decode import DecodeConfig
from manyheads.data.tokenizers.base import with_prefix
from manyheads.decoding.context import earlier_sentences
from manyheads.decoding.ensemble import Ensemble
from manyheads.documents.attempts import Attempts, assembled, drafts_of
from manyheads.documents.details import Details, details_of
from manyheads.documents.drafts import Draft, Drafter
from manyheads.documents.glossary import Glossary
from manyheads.documents.passages import Code, Kind, Part, Passage, Segment, Translations, as_plain_text
from manyheads.documents.scope import Setting
from manyheads.documents.sentences import Layout, layout_of, without_stand_ins
from manyheads.documents.strings.dialect import Dialect
from manyheads.documents.strings.parser import text_from
from manyheads.errors import UserError

_NO_SETTING = Setting()
_SYMBOL = "symbol"  # the name of a code for characters that the model's tokenizer lacks


class Translated(NamedTuple):
    """One passage in the other language."""

    text: str
    faults: list[str]
    details: list[Details]  # of each of its texts, if they were asked for


@dataclass(frozen=True)
class RealText:
    """A translator of text that may have several sentences, markup, placeholders and glossary terms."""

    model: Ensemble
    decode: DecodeConfig
    lang: str  # of the source
    glossary: Glossary
    marks_terms: bool = False  # whether the model was trained with terms marked in its sources

    @classmethod
    def of(
        cls, stored: ModelDescription, model: Ensemble, request: DecodingRequest, as_is: bool, glossary: Glossary
    ) -> Self | None:
        """Return a translator of real text for this model and request, or None where lines are taken as they are."""
        lang = None if as_is else stored.sentence_language(request)
        if glossary and not lang:
            raise UserError("a glossary is for a model that translates, and not for --as-is or an n-best list")
        return cls(model, request.decode, lang, glossary, stored.card.marks_terms) if lang else None

    def translate_lines(
        self,
        lines: Sequence[str],
        prefix: str | None,
        first_line: int = 1,
        with_details: bool = False,
        setting: Setting = _NO_SETTING,
    ) -> list[Translated]:
        """Translate each line as a string. The model's tags that it begins with go before each of its sentences."""
        tags = set(self.model.tokenizer.tags)
        dialect = Dialect(own_tokens=frozenset(tags | set(self.model.tokenizer.added_tokens)))
        passages = []
        prefixes = []
        for number, line in enumerate(lines, first_line - setting.done):
            leading = list(takewhile(lambda word: word in tags, line.split()))
            for tag in leading:
                line = line.lstrip().removeprefix(tag).removeprefix(" ")
            line = line if line.strip() else ""
            passages.append(Passage([text_from([line], line, as_plain_text, dialect)], number))
            prefixes.append(" ".join(filter(None, [prefix, *leading])))
        return self.translate(passages, prefixes, with_details, setting)

    def translate(
        self,
        passages: Sequence[Passage],
        prefixes: Sequence[str],
        with_details: bool = False,
        setting: Setting = _NO_SETTING,
    ) -> list[Translated]:
        """Translate each passage, with its prefix before each of its sentences."""
        if len(passages) <= setting.done:
            return []
        layouts = self._layouts([segment for passage in passages for segment in passage.segments()])
        drafts: dict[Segment, list[Draft]] = {}
        for passage, prefix in zip(passages, prefixes, strict=True):
            drafts |= {segment: drafts_of(layouts[segment], passage.line, prefix) for segment in passage.segments()}
        if setting.documents:
            self._give_contexts(passages, drafts, setting)
        passages = passages[setting.done :]
        drafts = {segment: drafts[segment] for passage in passages for segment in passage.segments()}

        lines = [passage.line for passage in passages]
        drafter = Drafter(self.model, self.decode, range(min(lines), max(lines) + 1))
        all_drafts = [draft for of_segment in drafts.values() for draft in of_segment]
        Attempts(drafter, self.glossary, self.marks_terms).finish(all_drafts)
        if with_details:
            drafter.align(list(_as_translated(all_drafts)))

        translations = Translations()
        for segment, of_segment in drafts.items():
            translations.parts[segment] = list(map(_as_it_was, assembled(layouts[segment], of_segment)))
        return [_translated(passage, translations, drafts, with_details) for passage in passages]

    def _give_contexts(self, passages: Sequence[Passage], drafts: dict[Segment, list[Draft]], setting: Setting) -> None:
        """Give each draft of the passages that are to be translated the sentences before it in its document."""
        by_passage = [[draft for segment in passage.segments() for draft in drafts[segment]] for passage in passages]
        in_order = list(chain.from_iterable(by_passage))
        documents = [number for number, some in zip(setting.documents, by_passage, strict=True) for _ in some]
        # A stand-in of another sentence might be copied into this one's translation.
        sources = [with_prefix(draft.prefix, without_stand_ins(draft.sentence.text)) for draft in in_order]
        first = sum(map(len, by_passage[: setting.done]))
        contexts = earlier_sentences(self.model, sources, documents, self.decode, first)
        for draft, earlier in zip(in_order[first:], contexts, strict=True):
            draft.earlier = earlier

    def _layouts(self, segments: list[Segment]) -> dict[Segment, Layout]:
        """Divide each segment into sentences. What the model can neither read nor write becomes a code."""
        characters = {
            character for segment in segments for part in segment.parts if isinstance(part, str) for character in part
        }
        visible = sorted(character for character in characters if character.isprintable() and not character.isspace())
        unknown = "".join(visible[place] for place in self.model.tokenizer.unknown_words(visible))
        return {
            segment: layout_of(_with_unknown_kept(segment.parts, unknown), self.lang, self._cuts)
            for segment in segments
        }

    def _cuts(self, sentence: str) -> Iterator[int]:
        """Yield the places at which a sentence must be cut, if it is too long for the model."""
        named = sentence.replace("\ufffc", "X10")  # as long as a stand-in
        if len(named.encode()) < self.model.room("source") // 2:  # no token is shorter than a byte
            return
        if len(self.model.tokenizer.encode([named])[0]) <= self.model.room("source") * 3 // 4:
            return
        done = 0
        for part in self.model.short_parts(sentence):
            start = sentence.index(part, done)
            if done:
                yield start
            done = start + len(part)


def _with_unknown_kept(parts: Sequence[Part], unknown: str) -> list[Part]:
    """Return the parts with a code for each run of these symbols, and for each word that has only these letters.

    If most of the letters are unknown, the text is not for this model, and is left for the model to warn of.
    """
    if not unknown:
        return list(parts)
    symbols = regex.escape(regex.sub(r"\w", "", unknown))
    letters = regex.escape(regex.sub(r"\W", "", unknown))
    words = regex.findall(r"[^\W\d]", "".join(part for part in parts if isinstance(part, str)))
    has_few_unknown = 2 * sum(letter in unknown for letter in words) < len(words)
    forms = [f"[{symbols}]+" if symbols else "", rf"\b[{letters}]+\b" if letters and has_few_unknown else ""]
    pattern = "|".join(filter(None, forms)) or "(?!)"
    kept: list[Part] = []
    for part in parts:
        pieces = regex.split(f"({pattern})", part) if isinstance(part, str) else [part]
        kept += [
            Code(Kind.WORD, str(piece), _SYMBOL) if place % 2 else piece for place, piece in enumerate(pieces) if piece
        ]
    return kept


def _as_it_was(part: Part) -> Part:
    """Return a symbol's code as text again, so that it is escaped as text is."""
    return part.text if isinstance(part, Code) and part.name == _SYMBOL else part


def _as_translated(drafts: Iterable[Draft]) -> Iterator[Draft]:
    """Yield the drafts, with its pieces in place of any that was translated in pieces."""
    for draft in drafts:
        yield from _as_translated(draft.pieces) if draft.pieces else [draft]


def _translated(
    passage: Passage, translations: Translations, drafts: dict[Segment, list[Draft]], with_details: bool
) -> Translated:
    """Write a passage out, and gather what is known of each of its texts."""
    whole = passage.written(translations)
    faults = set()
    details = []
    for text in dict.fromkeys(passage.texts()):
        own = [draft for segment in text.segments() for draft in drafts[segment]]
        found = set().union(*(draft.faults for draft in own))
        if not translations.refused.isdisjoint(text.segments()):
            found.add("untranslated")
        faults |= found
        if with_details:
            translation = text.written(translations)
            details.append(details_of(text.original, translation, list(_as_translated(own)), sorted(found), text.shown))
    return Translated(whole, sorted(faults), details)
