"""XML as a stream of elements; WMT's XML; and the SGML of older WMT and IWSLT sets."""

import codecs
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lxml import etree

from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.records import Record, select
from manyheads.data.corpora.text import MAX_LINE_CHARACTERS, read_lines
from manyheads.errors import UserError

_TALK_TAGS = "doc|url|keywords|speaker|talkid|title|description|reviewer|translator"
_LIBXML2_ADVICE = r",? *(use|try|see) (XML_PARSE_\w+|xml[A-Z]\w+)( option)?\.?"  # for programmers


def wmt_rows(file: Input, sides: Sequence[Side], encoding: str | None, may_lack: bool) -> Iterator[Placed]:
    """Yield a row for each segment of a WMT XML file, as `select` does. Its place has the number of its document."""
    latest = 0

    def records() -> Iterator[Record]:
        nonlocal latest
        for number, record in wmt_segments(file, encoding):
            latest = number
            yield record

    for place, row in select(file, records(), sides, may_lack):
        yield place._replace(document=latest), row


def wmt_segments(file: Input, encoding: str | None) -> Iterator[tuple[int, Record]]:
    """Yield a record for each segment of a WMT XML file, with the number of its document.

    Fields are named as `src.en`, `ref.A.de` and `hyp.SYSTEM.de`.
    """
    for count, document in enumerate(elements(file, ["doc"], encoding)):
        for line_break in document.iter("br"):
            line_break.text = " "
        segments: dict[str, dict[str, str]] = {}
        for part in document.iterchildren("src", "ref", "hyp"):
            name = ".".join(filter(None, [part.tag, part.get("translator") or part.get("system"), part.get("lang")]))
            for number, segment in enumerate(part.iter("seg"), 1):
                segments.setdefault(segment.get("id", str(number)), {})[name] = "".join(segment.itertext())
        for fields in segments.values():
            yield count, (f"line {document.sourceline}", fields)


def elements(file: Input, names: Sequence[str], encoding: str | None) -> Iterator[Any]:
    """Yield the elements of an XML file that have one of these names, in any namespace.

    Each is dropped once used. Nothing outside the file is read, and libxml2 limits the depth to 256.
    """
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
                entity = next(element.iter(etree.Entity), None)
                if entity is not None:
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


def sgml_segments(file: Input, encoding: str | None) -> Iterator[Placed]:
    """Yield a row for each segment of an SGML file. Its place names its document and its id.

    These files have bare `&` and `<` in their sentences, which an XML or HTML parser refuses or swallows.
    """
    document = ""
    documents = 0
    pending = ""
    opened_at = 0
    for number, line in enumerate(read_lines(file, encoding), 1):
        is_within_segment = pending and len(pending) <= MAX_LINE_CHARACTERS and "seg" not in line.lower()
        if not pending:
            opened_at = number
        end = 0
        pending += f" {line}"
        if is_within_segment:
            continue
        for tag in re.finditer(r"<doc\b([^<>]*)>|<seg\b([^<>]*?)(?:/>|>(.*?)(</seg\s*>|$))", pending, re.I | re.S):
            document_attributes, segment_attributes, content, closing_tag = tag.groups()
            if document_attributes is not None:
                document = _attribute(document_attributes, "docid")
                documents += 1
            elif content and (len(content) > MAX_LINE_CHARACTERS or re.search(r"<seg\b", content, re.I)):
                raise UserError(f"{file}, line {opened_at}: this <seg> is not closed")
            elif closing_tag == "":  # the segment goes on in the next line
                end = tag.start()
                break
            else:
                text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), content or "")
                where = f"segment {_attribute(segment_attributes, 'id')} of {document}"
                yield Place(file, where, document=documents), (text,)
        else:
            end = len(pending)
        pending = pending[end:]
    if pending:
        raise UserError(f"{file}, line {opened_at}: this <seg> is not closed")


def _attribute(attributes: str, name: str) -> str:
    """Return the value of the named one among a tag's attributes, quoted or not, or a blank if it is not there."""
    match = re.search(rf"""\b{name}\s*=\s*["']?([^"'\s]*)""", attributes, re.I)
    return match[1] if match else ""


def untagged_rows(file: Input, lines: Iterable[str]) -> Iterator[Placed]:
    """Yield the sentences among the lines of one of IWSLT's `train.tags` files. The others describe the next talk."""
    descriptions = 0
    count = 0
    for line in lines:
        if re.match(rf"\s*</?({_TALK_TAGS})[\s/>]", line):
            descriptions += 1
        else:
            count += 1
            yield Place(file, f"line {count}", document=descriptions), (line,)
