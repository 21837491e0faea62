"""Tags and Markdown within a string. Only what pairs up is markup: `<Enter>` is a word, and `[` is a bracket."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from manyheads.documents import tags
from manyheads.documents.passages import Code, Kind, Part, Passage, Piece, Writer, as_plain_text, partners, text_of

LINK = "["  # the names of Markdown's pairs are their opening marks
# Without an end tag, a name such as <input>, <title> or <option> is more likely a word of a usage message.
_SURELY_BLOCKS = {"blockquote", "br", "dd", "div", "dl", "dt", "hr", "li", "ol", "p", "td", "th", "tr", "ul"}
_SURELY_BLOCKS |= {"tbody", "thead", "html", *(f"h{level}" for level in range(1, 7))}

TextMaker = Callable[[list[Part], str, Writer], Piece]  # as `parser.text_from`, for an attribute's value


def tag_code(tag: str, make_text: TextMaker) -> Code:
    """Return the code of a tag, as if it had its partner. The attributes that people read are to be translated."""
    name = tags.name_of(tag)
    if tag.startswith("</"):
        return Code(Kind.CLOSE, tag, name)
    content = tag if tags.translation_wish(tag) is False else with_translated_attributes(tag, make_text)
    if not tag.endswith("/>"):
        return Code(Kind.OPEN, content, name)
    return Code(kind_of_empty(name), content, name)


def kind_of_empty(name: str) -> Kind:
    """Return what an element with no content is to its sentence."""
    if name in tags.BLOCKS:
        return Kind.BREAK
    return Kind.POINT if name in ("a", "wbr") else Kind.WORD


def with_translated_attributes(tag: str, make_text: TextMaker) -> Piece:
    """Return a start tag with a text for each attribute that people read."""
    pieces: list[Piece] = []
    done = 0
    for _, value, start, stop in tags.attributes_with_text(tag):
        write = partial(_as_attribute, "'" if tag[start] == "'" else '"')
        pieces += [tag[done:start], make_text([value or ""], tag[start:stop], write)]
        done = stop
    return Passage([*pieces, tag[done:]]) if pieces else tag


def _as_attribute(mark: str, parts: list[Part]) -> str:
    return tags.quoted(as_plain_text(parts), mark)


def with_pairs_settled(
    parts: Sequence[Part], is_markup: Callable[[Code], bool], spellings: Sequence[str]
) -> list[Part]:
    """Return the parts with each of the string's own OPENs and CLOSEs as what it turns out to be.

    `is_markup` tells them from the file's, which are settled already. `spellings` has each part as it was written.
    """
    paired = partners(parts)
    settled: list[Part] = []
    index = 0
    while index < len(parts):
        part = parts[index]
        if isinstance(part, str) or not is_markup(part):
            settled.append(part)
        elif index not in paired:
            settled.append(_alone(part, parts[index - 1] if index else "", parts[index + 1 : index + 2]))
        elif _is_kept_whole(part):
            whole = "".join(spellings[index : paired[index] + 1])
            settled.append(Code(Kind.BREAK if part.name in tags.BLOCKS else Kind.WORD, whole))
            index = paired[index]
        elif part.name == LINK and "]" in (part.text, text_of(parts[paired[index]])):  # with no address
            settled.append(part.text)
        else:
            settled.append(replace(part, kind=Kind.BREAK) if part.name in tags.BLOCKS else part)
        index += 1
    return settled


def _is_kept_whole(code: Code) -> bool:
    """Return whether a code opens an element that is not to be translated."""
    return code.kind is Kind.OPEN and code.text.startswith("<") and tags.translation_wish(code.text) is False


def _alone(code: Code, before: Part, after: Sequence[Part]) -> Part:
    """Return what an OPEN or a CLOSE is that has no partner."""
    if not code.text.startswith("<"):
        return code.text
    has_values = any(attribute.value is not None for attribute in tags.attributes_of(code.text))
    if code.kind is Kind.CLOSE or code.name in _SURELY_BLOCKS or (has_values and code.name not in tags.VOID):
        return replace(code, kind=Kind.BREAK)  # its partner is in another string
    is_between_letters = text_of(before)[-1:].isalnum() and any(text_of(part)[:1].isalnum() for part in after)
    if is_between_letters and " " in code.text and not has_values:  # as in `x<y and y>z`
        return code.text
    return replace(code, kind=kind_of_empty(code.name) if has_values or code.name == "wbr" else Kind.WORD)
