"""A sentence's context: the sentences before it in its document, which the model reads as a part of the source."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyheads.config.data import ContextSides
from manyheads.data.examples import Examples, Sentences
from manyheads.data.tokenizers.base import Tokenizer

_MOST_BYTES_A_TOKEN = 8  # on average over a sentence

Earlier = tuple[tuple[str, str], ...]  # some sentences with their translations, the nearest first


class Context(NamedTuple):
    """How much of its earlier sentences a source carries, and in which languages."""

    tokens: int = 0
    sides: ContextSides = "both"

    @property
    def has_targets(self) -> bool:
        return self.sides != "source"

    @property
    def most_sentences(self) -> int:
        """The most sentences that a context can have. Each takes a token and a break."""
        return -(-self.tokens // 2)

    def reach(self, sources: Sequence[str]) -> int:
        """Return how many of these earlier sources, the nearest first, a context may have room for.

        It needs no tokenizer and no translations, so it errs on the side of more.
        """
        left = self.tokens
        for count, source in enumerate(sources):
            if left <= 0:
                return count
            left -= 1 + max(len(source.split()), len(source.encode(errors="replace")) // _MOST_BYTES_A_TOKEN)
        return len(sources)

    def added(
        self, sources: list[list[int]], earlier: Sequence[Earlier], tokenizer: Tokenizer, room: int | None = None
    ) -> list[list[int]]:
        """Return each source's ids with those of its context. With `room`, none grows beyond that many."""
        budgets = [min(self.tokens, room - len(ids)) if room else self.tokens for ids in sources]
        left = [budget if ids else 0 for budget, ids in zip(budgets, sources, strict=True)]
        texts: list[list[list[int]]] = [[] for _ in sources]
        plain = tokenizer.unprompted
        encoders = {"source": [(0, plain.encode)], "target": [(1, plain.encode_targets)]}
        encoders["both"] = encoders["target"] + encoders["source"]  # a translation follows its source, so is nearer
        open_places: Sequence[int] = range(len(sources))
        for distance in range(max(map(len, earlier), default=0)):
            for side, encode in encoders[self.sides]:
                open_places = [place for place in open_places if left[place] > 0 and distance < len(earlier[place])]
                wanted = [tokenizer.as_context(earlier[place][distance][side]) for place in open_places]
                for place, ids in zip(open_places, encode(wanted), strict=True):
                    texts[place].append(ids)
                    left[place] -= len(ids) + 1
        return [
            tokenizer.with_context(ids, of_source, budget) if of_source else ids
            for ids, of_source, budget in zip(sources, texts, budgets, strict=True)
        ]

    def added_to(
        self, examples: Examples, earlier: Sequence[Earlier], tokenizer: Tokenizer, most: int | None = None
    ) -> Examples:
        """Return the examples with their contexts. With `most`, no source grows beyond that, counting its frame."""
        if not (self.tokens and any(earlier)):
            return examples
        frame = tokenizer.frame("source")
        framed = np.split(examples.source.tokens, examples.source.starts[1:])
        sources = [ids[len(frame.before) : len(ids) - len(frame.end)].tolist() for ids in framed]
        sources = self.added(sources, earlier, tokenizer, most and most - frame.size)
        return examples.with_arrays(source=Sentences.from_ids(sources, frame))


NO_CONTEXT = Context()


class Recent:
    """The latest sentences of the document that is being read, as many as a context may have room for."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._document: int | None = None
        self._sources: deque[str] = deque()
        self._targets: deque[str] = deque()

    def before(self, document: int) -> Earlier:
        """Return what the next sentence of this document has before it."""
        return tuple(zip(self._sources, self._targets, strict=True)) if document == self._document else ()

    def add(self, document: int, source: str, target: str) -> None:
        """Note one more sentence."""
        if document != self._document:
            self.forget()
        self._document = document
        self._sources.appendleft(source)
        self._targets.appendleft(target)
        for _ in range(len(self._sources) - self._context.reach(self._sources)):
            self._sources.pop()
            self._targets.pop()

    def forget(self) -> None:
        """Note a gap in the document. No context reaches across it."""
        self._sources.clear()
        self._targets.clear()


def earlier_of(
    context: Context, sources: Sequence[str], targets: Sequence[str], documents: Sequence[int]
) -> list[Earlier]:
    """Return what each sentence has before it in its document. Blank sources are passed over."""
    recent = Recent(context)
    found = []
    for source, target, document in zip(sources, targets, documents, strict=True):
        found.append(recent.before(document))
        if source.strip():
            recent.add(document, source, target)
    return found
