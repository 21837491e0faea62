"""Writing translated Markdown. Its rules depend on context, so each spelling is parsed again before it is trusted."""

import re
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from manyheads.documents.formats.markdown_inlines import EMPHASES, events_of, parts_of
from manyheads.documents.passages import Code, Kind, Part, as_plain_text, joined_text, text_of

UNDERLINED = "UnderlinedHeading"
# For each kind of block, a document of one such block, and how many blocks open before its text.
_CONTEXTS = {
    "Heading": ("# {}", 1),
    "TableCell": ("| {} |\n|-|", 3),
    "Image": ("x {} x", 1),
}
_IN_A_LIST = ("- {}", 2)  # where a text has the most ways to turn into something else
_SPECIAL = re.compile(r"[\\`*\[\]<>~$|#!]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_AT_A_LINE_START = re.compile(r"(?:(?<=\A)|(?<=\A[0-9])|(?<=\A[0-9]{2})|(?<=\A[0-9]{3})|(?<=\A[0-9]{4}))[-+=:.)?]")
_LINE_BREAKS = {"SoftBreak": "\n  ", "HardBreak": "\\\n  "}


@dataclass(frozen=True)
class MarkdownSpelling:
    """The `Writer` of the text in one kind of block."""

    block: str
    labels: frozenset[str]  # that the document defines for links and footnotes, in lower case

    def __call__(self, parts: list[Part]) -> str | None:
        """Return the plainest spelling that means these parts: as they are, with escapes, or with HTML for emphasis."""
        with_html = list(map(_emphasis_as_html, parts))
        is_plain = not any(isinstance(part, str) and re.search("[*`|]", part) for part in parts)  # parsers differ there
        for attempt, is_escaped in ((parts, not is_plain), (parts, True), (with_html, True)):
            if self._is_read_as(attempt, is_escaped):
                return self._spelt(attempt, is_escaped)
        return None

    def _spelt(self, parts: list[Part], is_escaped: bool) -> str:
        """Return the parts as Markdown. An image's description is always escaped, since it may lie in a table."""
        if not is_escaped and self.block != "Image":
            return as_plain_text(parts)
        bar = "&#124;" if self.block == UNDERLINED else "\\|"  # some parsers take the line for a table's even with \|
        return as_plain_text(_escaped(part).replace("\\|", bar) if isinstance(part, str) else part for part in parts)

    def _is_read_as(self, parts: list[Part], is_escaped: bool) -> bool:
        """Return whether the parser makes these very parts of their spelling, in a block of this kind."""
        probe = joined_text(self._out_of_context(part) for part in parts)
        spelt = self._spelt(probe, is_escaped)
        context, depth = _CONTEXTS.get(self.block, _IN_A_LIST)
        labels = {
            label for label in re.findall(r"\[([^\[\]]+)\]", spelt) if " ".join(label.casefold().split()) in self.labels
        }
        document = "\n\n".join([context.format(spelt), *(f"[{label}]: x" for label in labels)])
        events = list(events_of(document))
        inline = list(takewhile(lambda event: event.is_inline, dropwhile(lambda event: not event.is_inline, events)))
        if not inline or events.index(inline[0]) != depth:
            return False
        expected = ["x ", *probe, " x"] if self.block == "Image" else probe
        return _signature(parts_of(inline, document, as_plain_text)) == _signature(expected)

    def _out_of_context(self, part: Part) -> Part:
        """Return a part without the indents and quotation marks of the blocks that it lies in."""
        if isinstance(part, str):
            return part
        if part.name in _LINE_BREAKS:
            return replace(part, content=_LINE_BREAKS[part.name]) if self.block not in _CONTEXTS else " "
        return replace(part, content=re.sub(r"[\r\n][>\s]*", " ", part.text))


def _signature(parts: list[Part]) -> list[tuple[bool, str]]:
    """Return whether each part is a code, and its characters. Spaces at the ends of words may come and go."""
    return [(isinstance(part, Code), text_of(part).strip()) for part in joined_text(parts) if text_of(part).strip()]


def _escaped(text: str) -> str:
    """Return some words with a backslash before each character that could begin Markdown."""
    return _AT_A_LINE_START.sub(r"\\\g<0>", _SPECIAL.sub(r"\\\g<0>", text))


def _emphasis_as_html(part: Part) -> Part:
    """Return a mark of emphasis as HTML's tag, which needs no space beside it."""
    if isinstance(part, str) or part.name not in EMPHASES:
        return part
    return replace(part, content=f"<{'/' if part.kind is Kind.CLOSE else ''}{EMPHASES[part.name]}>")
