"""An XML file as a tree in which each element knows where it lies, so that the file can be changed in place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from manyheads.documents.formats.base import character_index
from manyheads.errors import UserError

_DEEPEST = 256
_TAG = re.compile(r"""<(?:[^>"']|"[^"]*"|'[^']*')*+>""")  # for the end of a tag that the parser has accepted


@dataclass
class Element:
    """An element, with the indices in the file's text at which its start tag, its content and its end tag begin."""

    name: str  # without its prefix
    prefix: str  # with its colon
    attributes: dict[str, str]
    line: int
    start: int
    content_start: int
    content_stop: int = 0
    stop: int = 0
    children: list["Element | str"] = field(default_factory=list)

    def elements(self) -> Iterator["Element"]:
        """Yield the elements among its children."""
        return (child for child in self.children if isinstance(child, Element))

    def find(self, name: str) -> "Element | None":
        """Return its first child of this name."""
        return next((child for child in self.elements() if child.name == name), None)


def tree_of(text: str, origin: object) -> Element:
    """Parse a file's text and return its root. Nothing outside the file is read, and no entity is expanded."""
    parser = expat.ParserCreate("utf-8")
    parser.buffer_text = True
    index_of = character_index(text)
    path = [Element("", "", {}, 1, 0, 0)]

    def end_of_tag(start: int) -> int:
        tag = _TAG.match(text, start)
        return tag.end() if tag else start

    def opened(name: str, attributes: dict[str, str]) -> None:
        if len(path) > _DEEPEST:
            raise UserError(f"{origin}, line {parser.CurrentLineNumber} is nested deeper than the limit of {_DEEPEST}")
        start = index_of(parser.CurrentByteIndex)
        prefix, colon, local = name.rpartition(":")
        path.append(Element(local, prefix + colon, attributes, parser.CurrentLineNumber, start, end_of_tag(start)))
        path[-2].children.append(path[-1])

    def closed(_name: str) -> None:
        element = path.pop()
        is_empty = text.endswith("/>", element.start, element.content_start)
        element.content_stop = element.content_start if is_empty else index_of(parser.CurrentByteIndex)
        element.stop = element.content_start if is_empty else end_of_tag(element.content_stop)

    def refuse_entity(name: str, *_: object) -> None:
        raise UserError(f"{origin}, line {parser.CurrentLineNumber}: the entity {name} is not expanded here")

    parser.StartElementHandler = opened
    parser.EndElementHandler = closed
    parser.CharacterDataHandler = lambda characters: path[-1].children.append(characters)
    parser.EntityDeclHandler = refuse_entity
    parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(text.encode(), True)
    except expat.ExpatError as error:
        raise UserError(
            f"{origin}, line {error.lineno}: cannot be read as XML: {expat.ErrorString(error.code)}"
        ) from None
    return next(path[0].elements())
