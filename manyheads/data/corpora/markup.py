"""XML as a stream of elements; WMT's XML; and the SGML of older WMT and IWSLT sets."""

import codecs
import html
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lxml import etree

from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.records import Record
from manyheads.data.corpora.text import MAX_LINE_CHARACTERS, read_lines
from manyheads.errors import UserError

_TALK_TAGS = "doc|url|keywords|speaker|talkid|title|description|reviewer|translator"
_LIBXML2_ADVICE = r",? *(use|try|see) (XML_PARSE_\w+|xml[A-Z]\w+)( option)?\.?"  # for programmers


def wmt_segments(file: Input, encoding: str | None) -> Iterator[Record]:
    """Fields are named as `src.en`, `ref.A.de` and `hyp.SYSTEM.de`."""
    for document in elements(file, ["doc"], encoding):
        for line_break in document.iter("br"):
            line_break.text = " "
        segments: dict[str, dict[str, str]] = {}
        for part in document.iterchildren("src", "ref", "hyp"):
            name = ".".join(filter(None, [part.tag, part.get("translator") or part.get("system"), part.get("lang")]))
            for number, segment in enumerate(part.iter("seg"), 1):
                segments.setdefault(segment.get("id", str(number)), {})[name] = "".join(segment.itertext())
        for fields in segments.values():
            yield f"line {document.sourceline}", fields


def elements(file: Input, names: Sequence[str], encoding: str | None) -> Iterator[Any]:
    """Each is dropped once used. Nothing outside the file is read, and libxml2 limits the depth to 256."""
    safely = {"resolve_entities": False, "load_dtd": False, "no_network": True, "huge_tree": False}
    with file.open() as stream:
        source = codecs.EncodedFile(stream, "utf-8", encoding) if encoding else stream  # libxml2 knows fewer
        events = etree.iterparse(
            source,
            tag=[f"{{*}}{name}" for name in names],
            encoding=encoding and "utf-8",
            remove_comments=True,
            **safely,
        )
        try:
            for _, element in events:
                for entity in element.iter(etree.Entity):
                    raise UserError(f"{file}, line {element.sourceline}: the entity {entity.text} is not expanded here")
                yield element
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]
        except etree.XMLSyntaxError as error:
            problem = re.sub(_LIBXML2_ADVICE, " (that is past a limit on XML)", " ".join(error.msg.split()))
            raise UserError(f"{file}, line {error.lineno}: cannot be read as XML: {problem}") from None
        except UnicodeError:
            raise UserError(f"{file} is not valid {encoding}") from None


def sgml_segments(file: Input, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Each segment's place, as a document and an id, and its text.

    These files have bare `&` and `<` in their sentences, which an XML or HTML parser refuses or swallows.
    """
    document, pending, opened_at = "", "", 0
    for number, line in enumerate(read_lines(file, encoding), 1):
        is_within_segment = pending and len(pending) <= MAX_LINE_CHARACTERS and "seg" not in line.lower()
        opened_at, end = opened_at if pending else number, 0
        pending += f" {line}"
        if is_within_segment:
            continue
        for found in re.finditer(r"<doc\b([^<>]*)>|<seg\b([^<>]*?)(?:/>|>(.*?)(</seg\s*>|$))", pending, re.I | re.S):
            if found[1] is not None:
                document = _attribute(found[1], "docid")
            elif found[3] and (len(found[3]) > MAX_LINE_CHARACTERS or re.search(r"<seg\b", found[3], re.I)):
                raise UserError(f"{file}, line {opened_at}: this <seg> is not closed")
            elif found[4] == "":
                end = found.start()
                break
            else:
                text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), found[3] or "")
                yield f"segment {_attribute(found[2], 'id')} of {document}", text
        else:
            end = len(pending)
        pending = pending[end:]
    if pending:
        raise UserError(f"{file}, line {opened_at}: this <seg> is not closed")


def _attribute(attributes: str, name: str) -> str:
    found = re.search(rf"""\b{name}\s*=\s*["']?([^"'\s]*)""", attributes, re.I)
    return found[1] if found else ""


def untagged_lines(file: Input, encoding: str | None) -> Iterator[str]:
    """IWSLT's `train.tags` files: plain sentences, among lines that describe each talk."""
    return (line for line in read_lines(file, encoding) if not re.match(rf"\s*</?({_TALK_TAGS})[\s/>]", line))
