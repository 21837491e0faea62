"""The inline content of Markdown's blocks, as pulldown-cmark parses it: words, and a code for all else."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyromark

from manyheads.documents.formats.base import character_index
from manyheads.documents.formats.markdown_sites import DOLLAR, for_the_parser
from manyheads.documents.passages import Code, Kind, Part, Passage, Piece, Writer, as_plain_text, joined_text
from manyheads.documents.strings.markup import tag_code, with_pairs_settled
from manyheads.documents.strings.parser import text_from

_OPTIONS = (
    pyromark.Options.ENABLE_TABLES
    | pyromark.Options.ENABLE_FOOTNOTES
    | pyromark.Options.ENABLE_STRIKETHROUGH
    | pyromark.Options.ENABLE_TASKLISTS
    | pyromark.Options.ENABLE_HEADING_ATTRIBUTES
    | pyromark.Options.ENABLE_MATH
    | pyromark.Options.ENABLE_GFM
)
_WITH_FRONT_MATTER = (
    pyromark.Options.ENABLE_YAML_STYLE_METADATA_BLOCKS | pyromark.Options.ENABLE_PLUSES_DELIMITED_METADATA_BLOCKS
)
EMPHASES = {"Emphasis": "em", "Strong": "strong", "Strikethrough": "del"}  # with HTML's element for each
_KINDS = {
    "Code": Kind.WORD,
    "InlineMath": Kind.WORD,
    "DisplayMath": Kind.BREAK,
    "FootnoteReference": Kind.POINT,
    "SoftBreak": Kind.SPACE,
    "HardBreak": Kind.BREAK,
}
_INLINE = {*EMPHASES, *_KINDS, "Link", "Image", "Text", "InlineHtml"}
_DIRECTIVES = (":::", "--8<--", "[TOC]", "[[_TOC_]]")  # of MkDocs, Docusaurus and GitLab
_ATTRIBUTES = re.compile(r"\{(?::| ?[.#]| ?[\w-]+=)[^{}]*\}")  # of the element before, in MkDocs and kramdown
_OF_A_TITLE = re.compile(r"""(["'])\s*\)\Z""")


class Event(NamedTuple):
    """One step of the parser, with the characters that it covers."""

    name: str  # such as Paragraph or Text
    edge: str  # Start or End, for what holds other events
    value: Any
    start: int
    stop: int

    @property
    def is_inline(self) -> bool:
        return self.name in _INLINE


def events_of(text: str, options: pyromark.Options = _OPTIONS) -> Iterator[Event]:
    """Parse a document. The range of a text or a link takes in its escape or its empty label."""
    parsed = for_the_parser(text)
    index_of = character_index(parsed)
    done = 0  # by the last inline event
    by_link: list[int] = []  # the stop of each link that is open
    for event, span in pyromark.events_with_range(parsed, options=options):
        name, value = _name_and_value(event)
        edge = name if name in ("Start", "End") else ""
        if edge:
            name, value = _name_and_value(value)
        start = index_of(span["start"])
        stop = index_of(span["end"])
        if name == "Text" and DOLLAR not in text[start:stop]:
            value = value.replace(DOLLAR, "$")
        if name == "Text" and start > done and text[start - 1] == "\\":
            start -= 1
        if name in ("Link", "Image") and edge == "Start":
            by_link.append(stop + 2 if value["link_type"] == "Collapsed" and text.startswith("[]", stop) else stop)
            stop = by_link[-1]
        elif name in ("Link", "Image"):
            stop = by_link.pop()
        done = start if edge == "Start" else stop if name in _INLINE else done
        yield Event(name, edge, value, start, stop)


def front_matter_of(text: str) -> Event | None:
    """Return the settings that a document begins with, if it has any. The parser would find them anywhere."""
    if not text.startswith(("---", "+++")):
        return None
    first = next(events_of(text, _OPTIONS | _WITH_FRONT_MATTER))
    return first if first.name == "MetadataBlock" else None


def _name_and_value(event: Any) -> tuple[str, Any]:
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


class _Inline(NamedTuple):
    """A part, and the index in the document at which the next begins."""

    part: Part
    stop: int


def parts_of(events: Sequence[Event], text: str, write: Writer) -> list[Part]:
    """Return the parts of a run of inline events. `write` spells the description of an image."""
    if not events:
        return []
    inlines = _with_directives_kept(_with_attributes(_inlines(events, text, write)), text, events[0].start)
    starts = [events[0].start, *(inline.stop for inline in inlines)]
    spellings = [text[start:stop] for start, (_, stop) in zip(starts, inlines, strict=False)]
    return joined_text(with_pairs_settled([part for part, _ in inlines], _is_html, spellings))


def _is_html(code: Code) -> bool:
    return code.kind in (Kind.OPEN, Kind.CLOSE) and code.text.startswith("<")


def _inlines(events: Sequence[Event], text: str, write: Writer) -> list[_Inline]:
    """Return a part for each event, but one for all of an image, or of a link that has no words."""
    inlines: list[_Inline] = []
    opened: list[tuple[int, int]] = []  # each open element's index among the events, and among the parts
    for index, event in enumerate(events):
        raw = text[event.start : event.stop] if not event.edge else ""
        if event.edge == "Start":
            opened.append((index, len(inlines)))
            size = len(_opening_of(event, text))
            inlines.append(
                _Inline(Code(Kind.OPEN, text[event.start : event.start + size], event.name), event.start + size)
            )
        elif event.edge == "End":
            first_event, first_part = opened.pop()
            start = events[first_event]
            closing = text[inlines[-1].stop : event.stop]
            if event.name in EMPHASES:
                inlines.append(_Inline(Code(Kind.CLOSE, closing, event.name), event.stop))
            else:
                inlines[first_part:] = _link(start, inlines[first_part:], closing, text, write)
        elif event.name in ("SoftBreak", "HardBreak"):  # with the spaces before it, and the next line's indent
            following = events[index + 1] if index + 1 < len(events) else event
            stop = following.start if following.start >= event.stop else event.stop
            inlines.append(
                _Inline(
                    Code(_KINDS[event.name], text[inlines[-1].stop if inlines else event.start : stop], event.name),
                    stop,
                )
            )
        elif event.name == "InlineHtml":
            is_tag = raw[1] not in "!?"
            inlines.append(_Inline(tag_code(raw, text_from) if is_tag else Code(Kind.BREAK, raw), event.stop))
        else:
            inlines.append(_Inline(event.value if event.name == "Text" else Code(_KINDS[event.name], raw), event.stop))
    return inlines


def _with_attributes(inlines: list[_Inline]) -> list[_Inline]:
    """Return the parts with each list of attributes as a part of the code that it follows."""
    joined: list[_Inline] = []
    for part, stop in inlines:
        code = joined[-1].part if joined else ""
        found = _ATTRIBUTES.match(part) if isinstance(part, str) else None
        if found and isinstance(code, Code) and code.kind in (Kind.CLOSE, Kind.WORD):
            with_attributes = replace(code, content=Passage([code.content, found[0]]))
            joined[-1] = _Inline(with_attributes, joined[-1].stop + found.end())
            part = found.string[found.end() :]
        joined.append(_Inline(part, stop))
    return joined


def _opening_of(start: Event, text: str) -> str:
    """Return the characters that open an inline element."""
    is_double = start.name in ("Strong", "Image") or text.startswith("~~", start.start)
    return text[start.start : start.start + (2 if is_double else 1)]


def _link(start: Event, inlines: list[_Inline], closing: str, text: str, write: Writer) -> list[_Inline]:
    """Return the parts of a link or an image, given those of its opening and its content."""
    opening, *content = inlines
    kind = start.value["link_type"]
    label = text[opening.stop : inlines[-1].stop]
    has_words = kind not in ("Autolink", "Email") and any(
        isinstance(part, str) and re.search(r"[^\W\d]", part) for part, _ in content
    )
    if has_words and kind in ("Shortcut", "Collapsed"):  # its text was its label too, and only the text changes
        closing = f"][{label}]"
    ending = _with_title(closing, start.value["title"]) if kind == "Inline" else closing
    if start.name == "Image":
        description = text_from([part for part, _ in content], label, write) if has_words else label
        return [_Inline(Code(Kind.WORD, Passage(["![", description, ending])), start.stop)]
    if not has_words and kind != "Inline":
        return [_Inline(Code(Kind.WORD, text[start.start : start.stop]), start.stop)]
    return [*inlines, _Inline(Code(Kind.CLOSE, ending, start.name), start.stop)]


def _with_title(closing: str, title: str) -> Piece:
    """Return the end of a link, with a text for its title if that is written without escapes."""
    end = _OF_A_TITLE.search(closing)
    if not (title and end and closing.endswith(end[1] + title, 0, end.start())):
        return closing
    start = end.start() - len(title)
    return Passage([closing[:start], text_from([title], title, _as_title), closing[end.start() :]])


def _as_title(parts: list[Part]) -> str:
    return re.sub(r"""([\\"'&|])""", r"\\\1", as_plain_text(parts))


def _with_directives_kept(inlines: list[_Inline], text: str, start: int) -> list[_Inline]:
    """Return the parts with one code for each line that a site generator acts on, such as `:::note`."""
    kept: list[_Inline] = []
    is_line_start = True
    is_directive = False
    for part, stop in inlines:
        is_directive = is_directive or (is_line_start and text.startswith(_DIRECTIVES, start))
        is_line_start = isinstance(part, Code) and part.name in ("SoftBreak", "HardBreak")
        if is_line_start or not is_directive:
            is_beside_one = is_line_start and (is_directive or text.startswith(_DIRECTIVES, stop))
            kept.append(
                _Inline(
                    Code(Kind.BREAK, text[start:stop], part.name) if is_beside_one and isinstance(part, Code) else part,
                    stop,
                )
            )
        else:
            kept.append(_Inline(Code(Kind.BREAK, text[start:stop]), stop))
        is_directive = is_directive and not is_line_start
        start = stop
    return kept
