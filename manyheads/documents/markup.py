"""A line as plain sentences, and the sentences' translations as a line again, with all that must not be translated."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import sentencex

from manyheads.data.corpora.tokenised import UNSPACED

_TAG = r"</?[A-Za-z][\w:.-]*(?:\s[^<>]*)?/?>|</?\d+/?>"
_COPIED = (
    r"(?:https?://|ftp://|www\.)[^\s<>\"]*[^\s<>\".,;:!?)\]'»”]",
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
    r"\{\{[^{}]*\}\}|[$%#]?\{[^{}\s]*\}|`[^`]+`",
    r"(?<![\d%])%(?:\d+\$|\(\w+\))?[-+0#]?\d*(?:\.\d+)?[sdfix@](?!\w)|%\d+(?!\w)",
)
_MARKUP = re.compile(f"(?P<tag>{_TAG})|{'|'.join(_COPIED)}")
_SLOT = "\ufffc"  # Unicode's own stand-in for an object
_NEAR_ENOUGH = 0.6  # of a phrase's own translation to some words of the sentence's


class Tag(NamedTuple):
    place: int  # in the plain text
    text: str


@dataclass
class Sentence:
    """Its `text` has a slot for each of `copied`, and none of its `tags`."""

    text: str
    copied: list[str] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)

    @property
    def has_words(self) -> bool:
        return bool(self.text.replace(_SLOT, "").strip())

    def copy_as(self, start: int, stop: int, translation: str) -> None:
        """Have these characters of `text` come through as `translation`."""
        self.copied.insert(self.text.count(_SLOT, 0, start), translation)
        self.text = self.text[:start] + _SLOT + self.text[stop:]
        self.tags = [Tag(at if at <= start else max(at - (stop - start), start) + 1, text) for at, text in self.tags]

    def stand_ins(self) -> list[str]:
        """Short names that a model is likely to copy."""
        names = (f"X{number}" for number in count(1) if f"X{number}" not in self.text)
        return [next(names) for _ in self.copied]

    def source(self, with_stand_ins: bool = True) -> str:
        names = iter(self.stand_ins())
        return re.sub(_SLOT, lambda _: next(names) if with_stand_ins else "", self.text).strip()

    def came_through(self, translation: str) -> bool:
        return all(len(_finder(name).findall(translation)) == 1 for name in self.stand_ins())

    def phrases(self) -> list[str]:
        """Their own translations show where the tags around them go."""
        return [phrase for phrase in self._enclosed().values() if _SLOT not in phrase]

    def _enclosed(self) -> dict[int, str]:
        """By the number of an opening tag, the part of the sentence before the closing one that follows it."""
        return {
            number: phrase
            for number, (one, other) in enumerate(pairwise(self.tags))
            if _opens(one.text) and not _opens(other.text)
            if (phrase := self.text[one.place : other.place].strip()) not in ("", self.text.strip())
        }

    def restored(self, translation: str, phrases: dict[str, str]) -> str:
        """Whatever the model has lost goes where it was in the source, in proportion."""
        names, slots = self.stand_ins(), [found.start() for found in re.finditer(_SLOT, self.text)]
        for name, slot in zip(names, slots, strict=True):
            if not _finder(name).search(translation):
                at = self._in_proportion(slot, translation, is_end=False)
                translation = " ".join(filter(None, [translation[:at].strip(), name, translation[at:].strip()]))
        spans = {
            slot: found.span()
            for name, slot in zip(names, slots, strict=True)
            if (found := _finder(name).search(translation))
        }
        places = accumulate(self._places_of_tags(translation, phrases, spans), max)  # in their order, so still nested
        edits = [(at, at, number, tag.text) for number, (at, tag) in enumerate(zip(places, self.tags, strict=True))]
        edits += [(*spans[slot], 0, text) for slot, text in zip(slots, self.copied, strict=True)]
        parts, done = list[str](), 0
        for start, stop, _, text in sorted(edits):
            parts, done = [*parts, translation[done:start], text], max(done, stop)
        return "".join([*parts, translation[done:]])

    def _places_of_tags(
        self, translation: str, phrases: dict[str, str], spans: dict[int, tuple[int, int]]
    ) -> list[int]:
        places = [self._in_proportion(at, translation, not _opens(text)) for at, text in self.tags]
        for number, phrase in self._enclosed().items():
            at = self.text.find(phrase, self.tags[number].place)
            span = spans.get(at) if phrase == _SLOT else _nearest(phrases.get(phrase, ""), phrase, translation)
            places[number : number + 2] = span or places[number : number + 2]
        return places

    def _in_proportion(self, place: int, translation: str, is_end: bool) -> int:
        wanted = place / max(len(self.text.rstrip()), 1) * len(translation)
        edges = [0, len(translation), *(word.span()[is_end] for word in _words(translation))]
        return min(edges, key=lambda edge: abs(edge - wanted))


def _finder(name: str) -> re.Pattern:
    return re.compile(rf"(?<![A-Za-z0-9]){name}(?![0-9])")


def _opens(tag: str) -> bool:
    return not tag.startswith("</")


def _words(text: str) -> Iterator[re.Match]:
    return re.finditer(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", text)


def _nearest(translated: str, phrase: str, translation: str) -> tuple[int, int] | None:
    """The run of words that is most like a phrase's own translation, or like the phrase itself."""
    words, wanted = (
        list(_words(translation)),
        [each.casefold().strip(". ") for each in (translated, phrase) if translated],
    )
    longest = len(list(_words(translated))) + 1
    runs = [(first.start(), last.end()) for n, first in enumerate(words) for last in words[n : n + longest]]
    likeness = {
        run: max(
            (SequenceMatcher(None, translation[slice(*run)].casefold(), each).ratio() for each in wanted), default=0
        )
        for run in runs
    }
    best = max(runs, key=likeness.__getitem__, default=None)
    return best if best and likeness[best] >= _NEAR_ENOUGH else None


def sentences_of(line: str, lang: str, own_tokens: Collection[str]) -> list[Sentence]:
    """`own_tokens` look like markup, but are the model's."""
    plain, copied, tags, done = "", list[str](), [], 0
    for found in re.finditer(f"{_MARKUP.pattern}|{_SLOT}", line):
        if found[0] not in own_tokens:
            plain, done = plain + line[done : found.start()], found.end()
            if found["tag"]:
                tags.append(Tag(len(plain), found[0]))
            else:
                plain, copied = plain + _SLOT, [*copied, found[0]]
    plain += line[done:]
    ends = sorted({len(plain), *_sentence_ends(plain, lang)})
    sentences = []
    for start, stop in zip([0, *ends], ends, strict=False):
        own = [
            tag
            for tag in tags
            if tag.place < stop or stop == len(plain) or (tag.place == stop and not _opens(tag.text))
        ]
        text, tags = plain[start:stop], tags[len(own) :]
        slots = text.count(_SLOT)
        sentences.append(Sentence(text, copied[:slots], [Tag(max(at - start, 0), each) for at, each in own]))
        copied = copied[slots:]
    return sentences


def _sentence_ends(text: str, lang: str) -> Iterator[int]:
    """By finding each in the text, so that nothing is lost whatever the library leaves out."""
    at = 0
    for sentence in filter(None, map(str.strip, sentencex.segment(lang, text))):
        if (start := text.find(sentence, at)) > 0 and at:
            yield start
        at = start + len(sentence) if start >= 0 else at
