"""Markdown, as CommonMark and GitHub have it. `markdown_inlines.py` reads a block's text, and this finds the blocks."""

from collections.abc import Iterator
from itertools import groupby

import pyromark

from manyheads.documents.formats.base import Edit, FileFormat
from manyheads.documents.formats.front_matter import front_matter_edits
from manyheads.documents.formats.html import Page
from manyheads.documents.formats.markdown_inlines import Event, events_of, front_matter_of, parts_of
from manyheads.documents.formats.markdown_sites import blanked, for_the_parser
from manyheads.documents.formats.markdown_spelling import UNDERLINED, MarkdownSpelling
from manyheads.documents.strings.parser import text_from

_RULE = "---"


class Markdown(FileFormat):
    """A document whose code, addresses and layout stay."""

    suffixes = (".md", ".markdown", ".mdown", ".mkd")
    is_one_text = True

    def edits(self, text: str, origin: object) -> Iterator[Edit]:
        if settings := front_matter_of(text):
            yield from _front_matter_edits(text, settings)
            text = blanked(text[: settings.stop]) + text[settings.stop :]
        events = list(events_of(text))
        labels = _labels_in(text, events)
        page = Page(self.languages[1])  # an element of HTML may hold several blocks
        blocks: list[Event] = []
        for is_inline, group in groupby(events, lambda event: event.is_inline):
            if is_inline:
                yield from _inline_edits(list(group), blocks[-1], text, labels) if page.is_translated else ()
                continue
            for event in group:
                if event.edge == "Start":
                    blocks.append(event)
                elif event.edge == "End":
                    blocks.pop()
                # Within a quotation, each line of HTML has a mark that is no part of it.
                if event[:2] == ("HtmlBlock", "End") and all(block.name != "BlockQuote" for block in blocks):
                    yield from page.edits(text[event.start : event.stop], event.start)


def _front_matter_edits(text: str, settings: Event) -> Iterator[Edit]:
    """Yield the edits of what lies between the front matter's two rules, if that is YAML."""
    if settings.value == "YamlStyle":
        yield from front_matter_edits(text[len(_RULE) : settings.stop].rstrip()[: -len(_RULE)], len(_RULE))


def _inline_edits(events: list[Event], block: Event, text: str, labels: frozenset[str]) -> Iterator[Edit]:
    """Yield the edits of one block's own text."""
    start = events[0].start
    stop = events[-1].stop
    if block.name not in ("CodeBlock", "HtmlBlock"):
        parts = parts_of(events, text, MarkdownSpelling("Image", labels))
        is_underlined = block.name == "Heading" and start == block.start
        spelling = MarkdownSpelling(UNDERLINED if is_underlined else block.name, labels)
        yield Edit(start, stop, [text_from(parts, text[start:stop], spelling)])


def _labels_in(text: str, events: list[Event]) -> frozenset[str]:
    """Return the labels that a document defines for links and for footnotes, in lower case."""
    footnotes = (f"^{event.value}" for event in events if event[:2] == ("FootnoteDefinition", "Start"))
    return frozenset(label.casefold() for label in (*pyromark.reference_definitions(for_the_parser(text)), *footnotes))
