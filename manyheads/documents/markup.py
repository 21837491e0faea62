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
    """An HTML or XML tag that was taken out of a text, with the place where it stood."""

    place: int  # in the plain text
    text: str


@dataclass
class Sentence:
    """A sentence as plain text, with its markup set aside.

    Its `text` has a slot for each of `copied`, such as a link or a placeholder, and none of its `tags`.
    """

    text: str
    copied: list[str] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)

    @property
    def has_words(self) -> bool:
        """Whether it has anything to translate, beside its slots."""
        return bool(self.text.replace(_SLOT, "").strip())

    def copy_as(self, start: int, stop: int, translation: str) -> None:
        """Have these characters of `text` come through as `translation`."""
        self.copied.insert(self.text.count(_SLOT, 0, start), translation)
        self.text = self.text[:start] + _SLOT + self.text[stop:]
        self.tags = [Tag(at if at <= start else max(at - (stop - start), start) + 1, text) for at, text in self.tags]

    def stand_ins(self) -> list[str]:
        """Return a name for each slot, such as `X1`, that the text does not have and a model is likely to copy."""
        names = (f"X{number}" for number in count(1) if f"X{number}" not in self.text)
        return [next(names) for _ in self.copied]

    def source(self, with_stand_ins: bool = True) -> str:
        """Return the text for the model, with each slot replaced by its stand-in, or else left out."""
        names = iter(self.stand_ins())
        return re.sub(_SLOT, lambda _: next(names) if with_stand_ins else "", self.text).strip()

    def came_through(self, translation: str) -> bool:
        """Return whether the translation has each stand-in exactly once."""
        return all(len(_finder(name).findall(translation)) == 1 for name in self.stand_ins())

    def phrases(self) -> list[str]:
        """Return the phrases that pairs of tags enclose, but for any with a slot.

        Their own translations show where the tags around them go.
        """
        return [phrase for phrase in self._enclosed().values() if _SLOT not in phrase]

    def _enclosed(self) -> dict[int, str]:
        """Return the text between each opening tag and a closing one that comes next, by the opening tag's index.

        Text that is blank, or is the whole sentence, is left out.
        """
        enclosed = {}
        for number, (tag, next_tag) in enumerate(pairwise(self.tags)):
            if _opens(tag.text) and not _opens(next_tag.text):
                phrase = self.text[tag.place : next_tag.place].strip()
                if phrase not in ("", self.text.strip()):
                    enclosed[number] = phrase
        return enclosed

    def restored(self, translation: str, phrases: dict[str, str]) -> str:
        """Return the translation with the copied text in place of its stand-ins, and with the tags put back.

        `phrases` has the translation of each of `self.phrases()`. Whatever the model has lost goes where it was in the
        source, in proportion.
        """
        names = self.stand_ins()
        slots = [match.start() for match in re.finditer(_SLOT, self.text)]
        for name, slot in zip(names, slots, strict=True):
            if not _finder(name).search(translation):
                at = self._in_proportion(slot, translation, is_end=False)
                translation = " ".join(filter(None, [translation[:at].strip(), name, translation[at:].strip()]))
        spans = {}  # of each slot's stand-in, in the translation
        for name, slot in zip(names, slots, strict=True):
            if match := _finder(name).search(translation):
                spans[slot] = match.span()
        places = accumulate(self._places_of_tags(translation, phrases, spans), max)  # in their order, so still nested
        edits = [(at, at, number, tag.text) for number, (at, tag) in enumerate(zip(places, self.tags, strict=True))]
        edits += [(*spans[slot], 0, text) for slot, text in zip(slots, self.copied, strict=True)]
        parts = []
        done = 0
        for start, stop, _, text in sorted(edits):
            parts += [translation[done:start], text]
            done = max(done, stop)
        return "".join([*parts, translation[done:]])

    def _places_of_tags(
        self, translation: str, phrases: dict[str, str], spans: dict[int, tuple[int, int]]
    ) -> list[int]:
        """Return where each tag goes in the translation: around its phrase if that is found, or else in proportion."""
        places = [self._in_proportion(at, translation, not _opens(text)) for at, text in self.tags]
        for number, phrase in self._enclosed().items():
            at = self.text.find(phrase, self.tags[number].place)
            span = spans.get(at) if phrase == _SLOT else _nearest(phrases.get(phrase, ""), phrase, translation)
            if span:
                places[number : number + 2] = span
        return places

    def _in_proportion(self, place: int, translation: str, is_end: bool) -> int:
        """Return the index that is about as far through the translation as `place` is through the text.

        It is at the start of a word, or with `is_end` at the end of one, or else at either end of the translation.
        """
        wanted = place / max(len(self.text.rstrip()), 1) * len(translation)
        edges = [0, len(translation)]
        edges += [word.end() if is_end else word.start() for word in _words(translation)]
        return min(edges, key=lambda edge: abs(edge - wanted))


def _finder(name: str) -> re.Pattern:
    """Return a pattern that finds a stand-in, but not within a longer name."""
    return re.compile(rf"(?<![A-Za-z0-9]){name}(?![0-9])")


def _opens(tag: str) -> bool:
    """Return whether a tag is anything but a closing one."""
    return not tag.startswith("</")


def _words(text: str) -> Iterator[re.Match]:
    """Yield a match for each word. In a script without spaces, each character is a word."""
    return re.finditer(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", text)


def _nearest(translated: str, phrase: str, translation: str) -> tuple[int, int] | None:
    """Return the span of the words in `translation` that are most like `phrase` or its own translation.

    That is `translated`. The result is None if no run of words is near enough.
    """
    words = list(_words(translation))
    wanted = [text.casefold().strip(". ") for text in (translated, phrase)] if translated else []
    longest = len(list(_words(translated))) + 1
    runs = [(first.start(), last.end()) for n, first in enumerate(words) for last in words[n : n + longest]]

    def likeness(run: tuple[int, int]) -> float:
        start, stop = run
        candidate = translation[start:stop].casefold()
        return max((SequenceMatcher(None, candidate, text).ratio() for text in wanted), default=0)

    best = max(runs, key=likeness, default=None)
    return best if best and likeness(best) >= _NEAR_ENOUGH else None


def sentences_of(line: str, lang: str, own_tokens: Collection[str]) -> list[Sentence]:
    """Divide a line into sentences, each with its markup set aside.

    `own_tokens` look like markup, but are the model's, and so stay in the text.
    """
    plain, copied, tags = _without_markup(line, own_tokens)
    ends = sorted({len(plain), *_sentence_ends(plain, lang)})
    sentences = []
    for start, stop in pairwise([0, *ends]):
        # A closing tag between two sentences goes with the first, and an opening one with the second.
        own_tags = [
            tag
            for tag in tags
            if tag.place < stop or stop == len(plain) or (tag.place == stop and not _opens(tag.text))
        ]
        text = plain[start:stop]
        slots = text.count(_SLOT)
        shifted_tags = [Tag(max(tag.place - start, 0), tag.text) for tag in own_tags]
        sentences.append(Sentence(text, copied[:slots], shifted_tags))
        tags = tags[len(own_tags) :]
        copied = copied[slots:]
    return sentences


def _without_markup(line: str, own_tokens: Collection[str]) -> tuple[str, list[str], list[Tag]]:
    """Return a line's plain text with a slot for each thing to be copied, those things, and its tags."""
    plain = ""
    copied = []
    tags = []
    done = 0
    for match in re.finditer(f"{_MARKUP.pattern}|{_SLOT}", line):
        if match[0] in own_tokens:
            continue
        plain += line[done : match.start()]
        done = match.end()
        if match["tag"]:
            tags.append(Tag(len(plain), match[0]))
        else:
            plain += _SLOT
            copied.append(match[0])
    return plain + line[done:], copied, tags


def _sentence_ends(text: str, lang: str) -> Iterator[int]:
    """Yield the index at which each sentence but the first begins, and so the one before it ends.

    Each is looked for in the text, so that nothing is lost whatever the library leaves out.
    """
    at = 0
    for sentence in filter(None, map(str.strip, sentencex.segment(lang, text))):
        start = text.find(sentence, at)
        if start > 0 and at:
            yield start
        if start >= 0:
            at = start + len(sentence)
