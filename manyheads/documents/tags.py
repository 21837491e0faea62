"""One tag of HTML or XML: its name, its attributes and where their values lie, and what HTML's elements are."""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from manyheads.data.corpora.text import unescaped_html

_TAG_NAME = r"[A-Za-z][\w:.-]{0,80}+"
_VALUE = r"""(?:"[^"]{0,4000}+"|'[^']{0,4000}+'|[^\s"'=<>`]{1,4000}+)"""
# As CommonMark has it, with the numbered tags of i18next and of translation tools.
TAG = (
    rf"<{_TAG_NAME}(?:\s++[A-Za-z_:@][\w:.-]{{0,80}}+(?:\s*+=\s*+{_VALUE})?){{0,200}}+\s*+/?>"
    rf"|</{_TAG_NAME}\s*+>|</?[0-9]{{1,3}}(?: ?/)?>"
)
# A parser has found the tag's end already. These follow the HTML standard's states within a tag.
_NAME = re.compile(r"</?([^\s/>]*)")
_ATTRIBUTE = re.compile(r"""([^\s/>][^\s/>=]*)(?:\s*=\s*("[^"]*"|'[^']*'|[^\s>]*))?""")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Elements that end a sentence. Any other lies within one, as those of an unknown vocabulary mostly do.
BLOCKS = _names(
    "address article aside base blockquote body br button caption center col colgroup datalist dd details dialog dir "
    "div dl dt fieldset figcaption figure footer form frame frameset h1 h2 h3 h4 h5 h6 head header hgroup hr html "
    "iframe legend li link main menu meta nav noframes noscript ol optgroup option p pre rp rt script search section "
    "select style summary table tbody td template textarea tfoot th thead title tr ul"
)
VOID = _names("area base br col embed frame hr img input link meta param source track wbr")
NOT_LANGUAGE = _names("code kbd math pre samp script style svg textarea tt var xmp")
NOT_LANGUAGE |= _names("apiname cmdname codeblock codeph filename filepath programlisting")  # of DITA and DocBook


class Attribute(NamedTuple):
    """An attribute of a tag, with the place of its value, quotation marks included."""

    name: str  # in lower case
    value: str | None  # without its escapes
    start: int
    stop: int


def name_of(tag: str) -> str:
    """Return the name of a start or an end tag, in lower case."""
    match = _NAME.match(tag)
    return match[1].lower() if match else ""


def attributes_of(tag: str) -> Iterator[Attribute]:
    """Yield the attributes of a start tag."""
    for match in _ATTRIBUTE.finditer(tag, len(name_of(tag)) + 1):
        if match[2] is None:
            yield Attribute(match[1].lower(), None, match.end(), match.end())
        else:
            value = match[2][1:-1] if match[2][:1] in ('"', "'") else match[2]
            yield Attribute(match[1].lower(), unescaped_html(value), *match.span(2))


def is_self_closing(tag: str) -> bool:
    """Return whether a start tag ends in a slash that is not the end of a value without quotation marks."""
    return tag.endswith("/>") and all(attribute.stop < len(tag) - 1 for attribute in attributes_of(tag))


def values_of(tag: str) -> dict[str, str]:
    """Return the values of a start tag's attributes by name. The first of two with one name holds."""
    return {attribute.name: attribute.value or "" for attribute in reversed(list(attributes_of(tag)))}


def quoted(value: str, mark: str = '"') -> str:
    """Return an attribute's value as a tag spells it, between these quotation marks."""
    escaped = html.escape(value, quote=False).replace(mark, "&quot;" if mark == '"' else "&#39;")
    return f"{mark}{escaped}{mark}"


def with_attribute(tag: str, name: str, value: str) -> str:
    """Return a start tag in which this attribute has this value, and all else is as it was."""
    for attribute in attributes_of(tag):
        if attribute.name == name.lower() and attribute.value is not None:
            return tag[: attribute.start] + quoted(value) + tag[attribute.stop :]
    end = len(tag.removesuffix(">").removesuffix("/").rstrip())
    return f"{tag[:end]} {name}={quoted(value)}{tag[end:]}"


def translation_wish(tag: str) -> bool | None:
    """Return whether a start tag asks for its content to be translated, or None if it does not say."""
    values = values_of(tag)
    wish = values.get("translate", values.get("its:translate"))
    if name_of(tag) in NOT_LANGUAGE or "notranslate" in values.get("class", "").split():
        return False
    return None if wish is None else wish.lower() != "no"


def attributes_with_text(tag: str) -> list[Attribute]:
    """Return the attributes of an HTML start tag whose values are shown to people."""
    values = values_of(tag)
    names = {"alt", "title", "placeholder", "label", "aria-label", "aria-description"}
    if name_of(tag) == "input" and values.get("type", "").lower() in ("button", "reset", "submit"):
        names |= set() if "name" in values else {"value"}  # with a name, the value is sent to the server
    if name_of(tag) == "meta":
        subject = values.get("name", values.get("property", "")).lower().rpartition(":")[2]
        names = {"content"} if subject in ("description", "keywords", "title") else set()
    if name_of(tag) in ("link", "style"):  # their title is the name of a set of styles
        names = set()
    return [attribute for attribute in attributes_of(tag) if attribute.name in names and attribute.value]


def declaring_utf_8(declaration: str) -> str:
    """Return an XML declaration that names no other encoding than UTF-8."""
    is_utf_8 = values_of(declaration.removesuffix("?>")).get("encoding", "utf-8").lower() == "utf-8"
    return declaration if is_utf_8 else with_attribute(declaration.removesuffix("?>"), "encoding", "UTF-8") + "?>"
