"""Putting a sentence's tags and other marks into its translation, where the word alignment says that they belong."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

import numpy as np

from manyheads.data.corpora.stems import Span, word_spans
from manyheads.decoding.alignment import Alignment
from manyheads.documents.passages import Kind, Part, joined_text, partners
from manyheads.documents.sentences import Mark, Sentence

_DEEPEST = 40  # of elements within one another in one sentence
_HALF = 0.5  # a word belongs in an element if more than this share of its weight goes to that element's words
_WEIGHT_OF_A_STAND_IN = 5  # against a word's 1, since we know where it came from
_QUOTATION_MARKS = frozenset('"\u00ab\u00bb\u201c\u201d\u201e\u300c\u300d')
_STOPS = frozenset(".,:;!?\u3001\u3002\uff01\uff0c\uff1a\uff1f")


class NoRoom(Exception):
    """The translation has too few words for its sentence's tags and line breaks."""


@dataclass
class _Element:
    """A pair of tags around some source words, or the whole sentence. One tag may lie in another sentence."""

    opening: Mark | None
    closing: Mark | None = None
    children: list["_Element | Mark"] = field(default_factory=list)


def with_marks(sentence: Sentence, translation: str, alignment: Alignment) -> list[Part]:
    """Return the translation's parts with all the sentence's codes among them. Raise `NoRoom` if they do not fit.

    An element goes around the words that are aligned to its own, and within its parent. None is left empty.
    """
    placer = _Placer(sentence, translation, alignment.shares())
    placer.place(_tree_of(sentence), 0, len(placer.words), 0)
    return placer.parts([mark for mark in sentence.marks if mark.kind is Kind.SPACE])


def span_aligned_to(source_words: range, alignment: Alignment) -> range:
    """Return the run of target words that is best aligned to these source words."""
    gains = alignment.shares()[:, source_words.start : source_words.stop].sum(1) - _HALF
    return _best_runs([gains], [(False, False)], [1])[0]


def _tree_of(sentence: Sentence) -> _Element:
    """Return a sentence's elements as a tree, with its other marks as leaves."""
    marks = [mark for mark in sentence.marks if mark.kind is not Kind.SPACE]
    paired = partners([mark.parts[0] if mark.kind in (Kind.OPEN, Kind.CLOSE) else "" for mark in marks])
    path = [_Element(None)]
    for index, mark in enumerate(marks):
        if mark.kind is Kind.OPEN:
            path.append(_Element(mark))
            path[-2].children.append(path[-1])
        elif mark.kind is Kind.CLOSE and index in paired:
            element = path.pop()
            element.closing = mark
            start = marks[paired[index]].place
            if not sentence.text[start : mark.place].strip():  # it has no words to follow
                within = [part for inner in marks[paired[index] : index + 1] for part in inner.parts]
                path[-1].children[-1] = Mark(start, Kind.POINT, within)
        elif mark.kind is Kind.CLOSE:  # it was opened in an earlier sentence, and so holds all that has come
            path[0].children = [_Element(None, mark, path[0].children)]
        else:
            path[-1].children.append(mark)
    return path[0]


class _Placer:
    """The codes that go before and after each word of one translation."""

    def __init__(self, sentence: Sentence, translation: str, shares: np.ndarray) -> None:
        self._sentence = sentence
        self._translation = translation
        self.words = word_spans(translation)
        source_words = word_spans(sentence.text)
        self._source_starts = [start for start, _ in source_words]
        self._source_stops = [stop for _, stop in source_words]
        self._weights = np.ones(len(self.words))
        places = {sentence.text[start:stop]: index for index, (start, stop) in enumerate(source_words)}
        for index, (start, stop) in enumerate(self.words):
            if (name := translation[start:stop]) in sentence.stand_ins and name in places:
                shares[index] = np.arange(len(source_words)) == places[name]
                self._weights[index] = _WEIGHT_OF_A_STAND_IN
        # For each target word, the share of its weight that goes to the source words before each.
        self._share_before = np.pad(shares.cumsum(1), ((0, 0), (1, 0)))
        self._before: list[list[Part]] = [[] for _ in self.words]
        self._after: list[list[Part]] = [[] for _ in self.words]

    def place(self, element: _Element, start: int, stop: int, depth: int) -> None:
        """Put an element's tags around the target words from `start` to `stop`, and its children among them."""
        inner = [child for child in element.children if isinstance(child, _Element)]
        if depth > _DEEPEST or max(len(inner), 1) > stop - start:
            raise NoRoom
        self._before[start] += element.opening.parts if element.opening else []
        runs = self._runs_of(inner, start, stop)
        points = self._gaps_of([child for child in element.children if isinstance(child, Mark)], runs, start, stop)
        in_order: list[tuple[int, _Element | Mark, int]] = [(gap, mark, gap) for gap, mark in points]
        in_order += [(run.start, child, run.stop) for child, run in runs]
        for first, child, end in sorted(in_order, key=lambda entry: entry[0]):
            if isinstance(child, Mark):
                self._put(child, first, start, stop)
            else:
                self.place(child, first, end, depth + 1)
        self._after[stop - 1] += element.closing.parts if element.closing else []

    def _runs_of(self, elements: list[_Element], start: int, stop: int) -> list[tuple[_Element, range]]:
        """Return elements of one parent in the translation's order, each with a run of words of its own."""
        gains = [((self._share_within(element) - _HALF) * self._weights)[start:stop] for element in elements]
        anchors = [(element.opening is None, element.closing is None) for element in elements]
        centres = []
        for gain, (is_first, is_last) in zip(gains, anchors, strict=True):
            (alone,) = _best_runs([gain], [(False, False)], [1])
            centres.append((not is_first, is_last, alone.start + alone.stop))
        order = sorted(range(len(elements)), key=centres.__getitem__)
        needs = [_fewest_words(elements[n], 0) for n in order]
        runs = _best_runs([gains[n] for n in order], [anchors[n] for n in order], needs)
        return [
            (elements[n], self._trimmed(elements[n], range(start + run.start, start + run.stop), need))
            for n, run, need in zip(order, runs, needs, strict=True)
        ]

    def _trimmed(self, element: _Element, run: range, need: int) -> range:
        """Return an element's run without the punctuation at its ends that its source does not have there."""
        if not (element.opening and element.closing):
            return run
        source = self._sentence.text[element.opening.place : element.closing.place].strip()

        def is_added(index: int, edge: str) -> bool:
            word = self._translation[slice(*self.words[index])]
            return (word in _QUOTATION_MARKS and edge.isalnum()) or (word in _STOPS and edge not in _STOPS)

        while len(run) > need and is_added(run[0], source[:1]):
            run = run[1:]
        while len(run) > need and is_added(run[-1], source[-1:]):
            run = run[:-1]
        return run

    def _share_within(self, element: _Element) -> np.ndarray:
        """Return, for each target word, the share of its weight that goes to the element's source words."""
        first = bisect_right(self._source_stops, element.opening.place) if element.opening else 0
        end = bisect_left(self._source_starts, element.closing.place) if element.closing else -1
        return self._share_before[:, end] - self._share_before[:, first]

    def _gaps_of(
        self, marks: list[Mark], runs: list[tuple[_Element, range]], start: int, stop: int
    ) -> list[tuple[int, Mark]]:
        """Return each mark with the word that it goes before: where it best parts what it parted in the source."""
        is_taken = np.zeros(stop - start + 1, bool)
        for _, run in runs:
            is_taken[run.start + 1 - start : run.stop - start] = True
        gaps = []
        for mark in marks:
            share = self._share_before[start:stop, bisect_left(self._source_starts, mark.place)]
            agreement = np.pad((share - _HALF).cumsum(), (1, 0))
            gap = int(np.where(is_taken, -np.inf, agreement).argmax())
            is_taken[:gap] = True  # so that they keep their order
            gaps.append((start + gap, mark))
        return gaps

    def _put(self, mark: Mark, gap: int, start: int, stop: int) -> None:
        """Put a mark before the word at `gap`, or after the last word, with such spaces as it had."""
        text = self._sentence.text
        had_space_before = text[mark.place - 1 : mark.place].isspace()
        had_space_after = text[mark.place : mark.place + 1].isspace()
        is_apart = mark.kind is Kind.WORD or (had_space_before and had_space_after)
        is_spaced = start < gap < stop and self.words[gap - 1][1] < self.words[gap][0]
        leans_right = (is_spaced and (had_space_before or is_apart)) or (gap < stop and self._before[gap])
        if gap == start or leans_right:
            self._before[gap] += [*mark.parts, " " if is_apart else ""]
        else:
            self._after[gap - 1] += [" " if is_apart or had_space_before else "", *mark.parts]

    def parts(self, breaks: list[Mark]) -> list[Part]:
        """Return the words with their codes, and with these line breaks in place of some of their spaces."""
        break_before = self._places_of(breaks)
        parts: list[Part] = []
        done = 0
        for index, (start, stop) in enumerate(self.words):
            parts += break_before.get(index, [self._translation[done:start]])
            parts += [*self._before[index], *self._sentence.filled(self._translation[start:stop]), *self._after[index]]
            done = stop
        return joined_text(parts)

    def _places_of(self, breaks: list[Mark]) -> dict[int, list[Part]]:
        """Return the line breaks by the word that each goes before. Lines keep their share of the sentence's length."""
        gaps = [
            index
            for index in range(1, len(self.words))
            if _may_break(self._translation, *self.words[index - 1 : index + 1])
        ]
        if len(breaks) > len(gaps):
            raise NoRoom
        places = np.array([self.words[gap][0] for gap in gaps]) / len(self._translation)
        found = {}
        earliest = 0
        for number, mark in enumerate(breaks):
            latest = len(gaps) - (len(breaks) - number)
            distances = np.abs(places[earliest : latest + 1] - (mark.place + 1) / len(self._sentence.text))
            chosen = earliest + int(distances.argmin())
            found[gaps[chosen]] = mark.parts
            earliest = chosen + 1
        return found


def _may_break(text: str, before: Span, after: Span) -> bool:
    """Return whether a line may end between two words: at a space, or between letters of a script that has none."""
    return text[before[1] : after[0]] == " " or (before[1] == after[0] and text[after[0] - 1 : after[0] + 1].isalpha())


def _fewest_words(element: _Element, depth: int) -> int:
    """Return how many words an element needs, so that each element within it has one."""
    if depth > _DEEPEST:
        raise NoRoom
    return max(sum(_fewest_words(child, depth + 1) for child in element.children if isinstance(child, _Element)), 1)


def _best_runs(gains: list[np.ndarray], anchors: list[tuple[bool, bool]], needs: list[int]) -> list[range]:
    """Return a run of words for each element, one after another, such that the sum of their words' gains is highest.

    An element has a gain for each word. Its anchors say whether its run must begin at the first word, and whether it
    must end at the last. It needs some count of words at least.
    """
    if not gains:
        return []
    size = len(gains[0])
    if sum(needs) > size:
        raise NoRoom
    best = np.zeros(size + 1)  # of the runs so far, if they end by each place
    tables = []
    for gain, (is_first, is_last), need in zip(gains, anchors, needs, strict=True):
        sums = np.pad(gain.cumsum(), (1, 0))
        by_start = best - sums
        by_stop = np.full(size + 1, -np.inf)
        if is_first:
            by_start[1:] = -np.inf
        by_stop[need:] = sums[need:] + np.maximum.accumulate(by_start)[: size + 1 - need]
        if is_last:
            by_stop[:-1] = -np.inf
        best = np.maximum.accumulate(by_stop)
        tables.append((by_start, by_stop, need))
    runs = []
    limit = size
    for by_start, by_stop, need in reversed(tables):
        stop = int(by_stop[: limit + 1].argmax())
        limit = int(by_start[: stop - need + 1].argmax())
        runs.append(range(limit, stop))
    return runs[::-1]
