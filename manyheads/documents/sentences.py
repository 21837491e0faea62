"""A segment as plain sentences for a model, with its codes set aside, and all that lies between those sentences."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby
from typing import NamedTuple, Self

from manyheads.documents.boundaries import sentence_starts
from manyheads.documents.passages import Code, Kind, Part, is_of_kind, joined_text, partners, text_of

_OBJECT = "\ufffc"  # Unicode's own stand-in for an object
_STAND_IN = re.compile(r"(?<![A-Z])X[0-9]+")
# What sticks to a placeholder, as in `%dpx`, `%s/a/b` and `List<T>`, or joins two, as in `%s:%d`.
_GLUE_BEFORE = re.compile(r"(?<![^\W_])[A-Za-z0-9]+\Z")
_GLUE_AFTER = re.compile(r"[A-Za-z0-9]+(?![^\W_])|(?:/[\w-]+)+[/.][\w/-]+")
_GLUE_BETWEEN = re.compile(r"[!-~]{1,20}")
_LONGEST_GLUE = 40


class Mark(NamedTuple):
    """Some parts that were taken out of a sentence, with the place where they stood."""

    place: int  # in the sentence's text
    kind: Kind
    parts: list[Part]


@dataclass(frozen=True, eq=False)
class Sentence:
    """A sentence as a model sees it: without its tags, and with a stand-in such as `X1` for each placeholder."""

    parts: Sequence[Part]
    text: str
    stand_ins: dict[str, list[Part]]  # by name, in their order
    marks: list[Mark]

    @classmethod
    def of(cls, parts: Sequence[Part], has_stand_ins: bool = True) -> Self:
        """Set the codes of these parts aside. Without stand-ins, a placeholder leaves only a mark."""
        names = free_names("".join(part for part in parts if isinstance(part, str)))
        text = ""
        stand_ins = {}
        marks = []
        for group in _with_glue(parts):
            first = group[0]
            if any(is_of_kind(part, Kind.WORD) for part in group):
                if has_stand_ins:
                    name = next(names)
                    stand_ins[name] = group
                    text += name
                else:
                    marks.append(Mark(len(text), Kind.WORD, group))
            elif isinstance(first, str):
                text += first
            else:
                marks.append(Mark(len(text), first.kind, group))
                text += " " if first.kind is Kind.SPACE else ""
        return cls(parts, text, stand_ins, marks)

    def has_each_stand_in(self, translation: str) -> bool:
        """Return whether a translation has each stand-in just once, and has made up no other."""
        found = [name for name in stand_ins_in(translation) if name not in self._own_names]
        return not self.stand_ins or sorted(found) == sorted(self.stand_ins)

    def keeps_order(self, translation: str) -> bool:
        """Return whether the stand-ins of arguments that have no name or number are still in their order."""
        ordered = {name: None for name, parts in self.stand_ins.items() if ordered_codes(parts)}
        return [name for name in stand_ins_in(translation) if name in ordered] == list(ordered)

    def filled(self, text: str) -> list[Part]:
        """Return some of this sentence or of its translation, with the parts that each stand-in stands for."""
        parts: list[Part] = []
        done = 0
        for match in _STAND_IN.finditer(text):
            if match[0] in self.stand_ins:
                parts += [text[done : match.start()], *self.stand_ins[match[0]]]
                done = match.end()
        return [*parts, text[done:]]

    @cached_property
    def _own_names(self) -> set[str]:
        """The words of its own that look like stand-ins."""
        return set(stand_ins_in(self.text)) - self.stand_ins.keys()


Layout = list[Part | Sentence]  # a segment's sentences, and what stays as it is between them


def without_stand_ins(text: str) -> str:
    """Return a text without the words that look like stand-ins."""
    return " ".join(_STAND_IN.sub("", text).split())


def stand_ins_in(text: str) -> list[str]:
    """Return each word of a text that looks like a stand-in."""
    return _STAND_IN.findall(text)


def free_names(text: str) -> Iterator[str]:
    """Yield names for stand-ins that the text does not have. Models are likely to copy such a name."""
    taken = set(stand_ins_in(text))
    return (f"X{number}" for number in count(1) if f"X{number}" not in taken)


def edited(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Return the text with each start and stop replaced by a string. They are in order, and do not overlap."""
    pieces = []
    done = 0
    for start, stop, replacement in edits:
        pieces += [text[done:start], replacement]
        done = stop
    return "".join([*pieces, text[done:]])


def ordered_codes(parts: Iterable[Part]) -> list[Code]:
    """Return the codes that must keep their order."""
    return [part for part in parts if isinstance(part, Code) and part.is_ordered]


def _with_glue(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Yield each part as a list of one, but a placeholder together with all that sticks to it."""
    glued: list[Part] = []
    for index, part in enumerate(parts):
        if is_of_kind(part, Kind.WORD):
            glued.append(part)
            continue
        tail = ""
        if isinstance(part, str):
            precedes_one = index + 1 < len(parts) and is_of_kind(parts[index + 1], Kind.WORD)
            if glued and precedes_one and _GLUE_BETWEEN.fullmatch(part):
                glued.append(part)
                continue
            if glued and (after := _GLUE_AFTER.match(part)):
                glued.append(after[0])
                part = part[after.end() :]
            if precedes_one and (before := _GLUE_BEFORE.search(part, max(len(part) - _LONGEST_GLUE, 0))):
                tail = before[0]
                part = part[: before.start()]
        if glued:
            yield glued
        if part:
            yield [part]
        glued = [tail] if tail else []
    if glued:
        yield glued


def layout_of(parts: Sequence[Part], lang: str, cuts_of_long: Callable[[str], Iterable[int]]) -> Layout:
    """Divide a segment's parts into sentences. `cuts_of_long` says where to cut one that is too long for the model."""
    layout: Layout = []
    for is_break, group in groupby(parts, lambda part: is_of_kind(part, Kind.BREAK)):
        if is_break:
            layout += group
            continue
        for run in _apart(list(group)):
            for sentence in _cut(run, sentence_starts(_plain(run), lang)):
                for piece in _cut(sentence, cuts_of_long(_plain(sentence))):
                    layout += _trimmed(piece)
    return layout


def in_pieces(parts: Sequence[Part], at_every_code: bool) -> Layout:
    """Divide a sentence whose translation could not take its codes: at each of them, or else before each argument."""
    layout: Layout = []
    piece: list[Part] = []
    has_argument = False
    for group in _with_glue(parts):
        is_argument = bool(ordered_codes(group))
        if at_every_code and any(isinstance(part, Code) for part in group):
            layout += [*_trimmed(piece), *group]
            piece = []
            continue
        if is_argument and has_argument:
            layout += _trimmed(piece)
            piece = []
        piece += group
        has_argument |= is_argument
    return [*layout, *_trimmed(piece)]


def _plain(parts: Sequence[Part]) -> str:
    """Return the words of some parts, with one character for each placeholder and each line break."""
    return "".join(map(_seen, parts))


def _seen(part: Part) -> str:
    """Return the characters that a part has in `_plain`."""
    if isinstance(part, str):
        return part
    return {Kind.WORD: _OBJECT, Kind.SPACE: " "}.get(part.kind, "")


def _has_words(parts: Iterable[Part]) -> bool:
    return any(isinstance(part, str) and any(map(str.isalpha, part)) for part in parts)


def _apart(parts: list[Part]) -> Iterator[list[Part]]:
    """Yield the parts in runs, cut between the links of a menu: elements that touch, or that have no words around."""
    is_a_menu = not _has_words(_outside_elements(parts))
    start = 0
    before = ""  # the last character so far
    has_closed = False  # an element, since then
    opening = None  # the index of the first OPEN since that
    for index, part in enumerate(parts):
        if seen := _seen(part).strip() if is_a_menu else _seen(part):
            if opening and before.isalnum() and seen[0].isupper():
                yield parts[start:opening]
                start = opening
            before = seen[-1]
            has_closed = False
            opening = None
        elif is_of_kind(part, Kind.OPEN) and has_closed:
            opening = opening or index
        has_closed |= is_of_kind(part, Kind.CLOSE)
    yield parts[start:]


def _outside_elements(parts: Sequence[Part]) -> Iterator[Part]:
    """Yield the parts that no pair of tags encloses."""
    depth = 0
    for part in parts:
        depth += is_of_kind(part, Kind.OPEN) - is_of_kind(part, Kind.CLOSE)
        if depth <= 0:
            yield part


def _cut(parts: Sequence[Part], places: Iterable[int]) -> Iterator[list[Part]]:
    """Yield the parts in runs, each of which begins at one of these places in their `_plain` text.

    A tag at such a place goes with the run before it, unless it opens an element.
    """
    cuts = deque(places)
    run: list[Part] = []
    position = 0
    for part in parts:
        size = len(_seen(part))
        if isinstance(part, str):
            done = 0
            while cuts and cuts[0] < position + size:
                stop = cuts.popleft() - position
                yield joined_text([*run, part[done:stop]])
                run = []
                done = stop
            part = part[done:]
        elif cuts and cuts[0] == position and (size or part.kind is Kind.OPEN):
            cuts.popleft()
            yield joined_text(run)
            run = []
        run.append(part)
        position += size
    yield joined_text(run)


def _trimmed(parts: Sequence[Part]) -> Layout:
    """Return a sentence, between the spaces and the codes at its ends. Those stay as they are."""
    if not _has_words(parts):
        return list(parts)
    paired = partners(parts)
    is_content = [bool(_seen(part).strip()) for part in parts]
    first = is_content.index(True)
    last = len(parts) - 1 - is_content[::-1].index(True)
    # An element stays in the sentence if it holds only some of its words.
    start = min([first, *(paired[index] for index in range(first, last) if index in paired)])
    stop = max([last, *(paired[index] for index in range(first, last) if index in paired)]) + 1
    inner = list(parts[start:stop])
    leading = ""
    trailing = ""
    if isinstance(inner[0], str):
        leading = inner[0].removesuffix(inner[0].lstrip())
        inner[0] = inner[0].lstrip()
    if isinstance(inner[-1], str):
        trailing = inner[-1].removeprefix(inner[-1].rstrip())
        inner[-1] = inner[-1].rstrip()
    return [*parts[:start], leading, Sentence.of(inner), trailing, *parts[stop:]]


def with_spaces_between(layout: Iterable[Part | list[Part]]) -> list[Part]:
    """Return a layout, in which each sentence has become the parts of its translation, as one list of parts.

    Chinese and Japanese have no space after their full stops, and other languages need one.
    """
    parts: list[Part] = []
    ending = ""  # of the last sentence, if no more than spaces and tags have come since
    gap: list[Part] = []
    for item in layout:
        if not isinstance(item, list):
            gap.append(item)
            continue
        is_unspaced = bool(re.search(r"[\u3002\uff01\uff1f]\W*$", ending))
        between = _plain(gap)
        if is_unspaced and between == " ":
            gap = [part for part in gap if part != " "]
        elif re.search(r"[.!?,;:]\W*$", ending) and not any(map(text_of, gap)):
            gap = [" "]
        parts += [*gap, *item]
        gap = []
        ending = _plain(item)[-4:]
    return joined_text([*parts, *gap])
