"""XLIFF 1.2 and 2. Each unit that has no finished translation gets a target."""

import html
import re
from collections.abc import Iterator
from functools import partial

from manyheads.data.corpora.inputs import Input
from manyheads.documents import tags
from manyheads.documents.formats.base import Edit, FileFormat, newline_of
from manyheads.documents.formats.xml_tree import Element, tree_of
from manyheads.documents.passages import Code, Kind, Part, Text, as_plain_text
from manyheads.documents.strings.dialect import ANY_STRING
from manyheads.documents.strings.parser import text_from
from manyheads.errors import UserError

_CONTAINERS = ("g", "pc", "mrk")
_OPENING = {"bx": ("rid", "id"), "bpt": ("rid", "id"), "sc": ("id",), "sm": ("id",)}  # with what names the pair
_CLOSING = {"ex": ("rid", "id"), "ept": ("rid", "id"), "ec": ("startRef",), "em": ("startRef",)}
_UNFINISHED = ("new", "needs-translation", "initial")
_OF_ANGULAR = re.compile(r"(START|CLOSE)_(\w+?)(?:_[0-9]+)?")  # it writes each tag as an <x> with such an id


class Xliff(FileFormat):
    """A file of units to translate. Those with `translate="no"`, and finished translations, stay."""

    suffixes = (".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff")

    @classmethod
    def is_corpus(cls, file: Input) -> bool:
        return True

    def edits(self, text: str, origin: object) -> Iterator[Edit]:
        root = tree_of(text, origin)
        if root.name != "xliff":
            raise UserError(f"{origin} is not XLIFF: its root is <{root.name}>")
        if text.startswith("<?xml"):
            stop = text.index("?>") + 2
            yield Edit(0, stop, [tags.declaring_utf_8(text[:stop])])
        yield from self._edits_in(root, text, origin, is_translated=True)

    def _edits_in(self, element: Element, text: str, origin: object, is_translated: bool) -> Iterator[Edit]:
        """Yield the edits of an element and of all the units within it."""
        attributes = element.attributes
        is_translated = attributes.get("translate", "yes" if is_translated else "no") != "no"
        if element.name in ("trans-unit", "segment"):
            yield from _with_target(element, text) if is_translated else ()
            return
        for source_name, target_name in (("source-language", "target-language"), ("srcLang", "trgLang")):
            if source_name in attributes:
                self.check_languages(attributes[source_name], attributes.get(target_name), origin)
                if self.languages[1] and not attributes.get(target_name):
                    tag = tags.with_attribute(
                        text[element.start : element.content_start], target_name, self.languages[1]
                    )
                    yield Edit(element.start, element.content_start, [tag])
        for child in element.elements():
            if child.name not in ("header", "skeleton", "bin-unit"):
                yield from self._edits_in(child, text, origin, is_translated)


def _with_target(unit: Element, text: str) -> Iterator[Edit]:
    """Yield the edit that adds a unit's target, or fills it in, unless it is finished."""
    source = unit.find("seg-source") or unit.find("source")
    target = unit.find("target")
    if not source or (target and _is_finished(unit, target)):
        return
    original = text[source.content_start : source.content_stop]
    write = partial(_as_xml, newline_of(original))
    translated: Text = text_from(list(_parts_of(source, text)), original, write, ANY_STRING)
    if not target:
        before = text[unit.content_start : source.start]
        indent = before[len(before.rstrip()) :]
        yield Edit(
            source.stop, source.stop, [f"{indent}<{source.prefix}target>", translated, f"</{source.prefix}target>"]
        )
        return
    tag = re.sub(r"\s*/>$", ">", text[target.start : target.content_start])
    if target.attributes.get("state") in _UNFINISHED:
        tag = tags.with_attribute(tag, "state", "needs-review-translation")
    yield Edit(target.start, target.stop, [tag, translated, f"</{target.prefix}target>"])


def _is_finished(unit: Element, target: Element) -> bool:
    """Return whether a target is a translation, and not a blank or a copy that is marked as still to be done."""
    if unit.attributes.get("approved") == "yes":
        return True
    if unit.attributes.get("state") == "initial":  # in version 2, which has no state for a draft
        source = unit.find("source")
        return bool(source and _words_in(target).strip() and _words_in(target) != _words_in(source))
    return bool(_words_in(target).strip()) and target.attributes.get("state") not in _UNFINISHED


def _words_in(element: Element) -> str:
    """Return an element's text, with a mark for each code that stands for some."""
    return "".join(
        child if isinstance(child, str) else _words_in(child) if child.name in _CONTAINERS else "*"
        for child in element.children
    )


def _parts_of(element: Element, text: str) -> Iterator[Part]:
    """Yield the words and the inline codes of a source."""
    for child in element.children:
        if isinstance(child, str):
            yield child
            continue
        attributes = child.attributes
        is_kept = attributes.get("mtype") == "protected" or attributes.get("translate") == "no"
        if child.name in _CONTAINERS and child.children and not is_kept:
            is_segment = attributes.get("mtype") == "seg"
            yield Code(Kind.BREAK if is_segment else Kind.OPEN, text[child.start : child.content_start], child.name)
            yield from _parts_of(child, text)
            yield Code(Kind.BREAK if is_segment else Kind.CLOSE, text[child.content_stop : child.stop], child.name)
        else:
            yield _code_of(child, text[child.start : child.stop])


def _code_of(element: Element, raw: str) -> Code:
    """Return the code of an inline element that has no text to translate."""
    attributes = element.attributes
    for kind, names in ((Kind.OPEN, _OPENING), (Kind.CLOSE, _CLOSING)):
        if element.name in names:
            return Code(
                kind, raw, next((f"#{attributes[name]}" for name in names[element.name] if name in attributes), "")
            )
    if angular := _OF_ANGULAR.fullmatch(attributes.get("id", "")):
        return Code(Kind.OPEN if angular[1] == "START" else Kind.CLOSE, raw, angular[2])
    is_a_break = (
        element.name == "it"
        or attributes.get("ctype") in ("lb", "pb", "cb")
        or attributes.get("subType") in ("xlf:lb", "xlf:pb")
    )
    is_ordered = bool(re.search(r"%[-+ #0-9.]*[a-zA-Z@]", raw))  # it hides a conversion of printf
    return Code(Kind.BREAK if is_a_break else Kind.WORD, raw, is_ordered=is_ordered)


def _as_xml(newline: str, parts: list[Part]) -> str:
    """Return some parts as XML, in which a model's words can only be text."""
    return as_plain_text(
        html.escape(part, quote=False).replace("\r", "&#13;").replace("\n", newline) if isinstance(part, str) else part
        for part in parts
    )
