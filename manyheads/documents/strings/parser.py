"""A string as a segment: its words, and a code for each placeholder, tag, path and break."""

import html
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

from manyheads.documents.passages import (
    SLOT_END,
    SLOT_START,
    Code,
    Kind,
    Part,
    Piece,
    Segment,
    Text,
    Writer,
    joined_text,
    slot_of,
    well_paired,
)
from manyheads.documents.strings import icu, printf
from manyheads.documents.strings.dialect import ANY_STRING, PROSE, Dialect
from manyheads.documents.strings.lexer import Token, next_token
from manyheads.documents.strings.markup import LINK, tag_code, with_pairs_settled
from manyheads.documents.strings.mnemonics import without_mnemonic
from manyheads.documents.strings.spelling import Spelling

DEEPEST_BRANCH = 12  # of ICU arguments within one another. Any deeper is copied as it is
_LINE_MARKER = re.compile(r"[ \t]*(?:(?:[-*+>\u2013\u2014\u2022]|#{1,6}|[0-9]{1,3}\)|\[[ xX]\])[ \t]+)*")
_TEMPLATE_STATEMENT = re.compile(r"\{%|\{\{-?\s*(?:[#/^]|else\b|end\b|if\b|range\b|with\b)")
_UNNUMBERED_FIELD = re.compile(r"\{(?:[:!][^{}]*)?\}")
_SENTENCE_ENDS = (*".!?:;\u2026\u3002\uff01\uff1f", "")
_KINDS = {
    "bar": Kind.BREAK,
    "comment": Kind.POINT,
    "control": Kind.BREAK,
    "emoji": Kind.POINT,
    "escaped_break": Kind.BREAK,
}


def text_from(parts: Sequence[Part], original: str, write: Writer, dialect: Dialect = PROSE) -> Text:
    """Return the text of a file that has these words and codes, which it spells as `original`.

    The words have no escapes of the file's any more. `write` spells them, and any other words, as the file would.
    """
    codes: list[Code] = []
    pieces = []
    for part in well_paired(_without_reserved(parts)):
        pieces.append(part if isinstance(part, str) else slot_of(len(codes)))
        codes += [part] if isinstance(part, Code) else []
    return Text(segment_from("".join(pieces), dialect, codes), codes, original, write)


def _without_reserved(parts: Sequence[Part]) -> list[Part]:
    """Return the parts with a code for any character that would be taken for a slot's."""
    result: list[Part] = []
    for part in parts:
        pieces = re.split(f"([{SLOT_START}{SLOT_END}])", part) if isinstance(part, str) else [part]
        result += [Code(Kind.WORD, str(piece)) if place % 2 else piece for place, piece in enumerate(pieces)]
    return result


def segment_from(string: str, dialect: Dialect = ANY_STRING, outer_codes: Sequence[Code] = ()) -> Segment:
    """Parse a string. It may have slots, which stand for the `outer_codes` of its file."""
    label, mnemonic = without_mnemonic(string) if dialect.has_markup else (string, None)
    parser = _Parser(label, dialect, outer_codes)
    parts = parser.parts()
    arguments = [part for part in parts if isinstance(part, Code) and _takes_next_argument(part.text, dialect)]
    if not (dialect.numbers_arguments and all(isinstance(code.content, str) for code in arguments)):
        ordered: dict[Part, Code] = {code: replace(code, is_ordered=True) for code in arguments}
        parts = [ordered.get(part, part) for part in parts]
        arguments = []
    return Segment(parts, string, Spelling(label, dialect, parser.entities, mnemonic, arguments))


def _takes_next_argument(code: str, dialect: Dialect) -> bool:
    """Return whether a code has a placeholder that is known only by its place, as `%s` and `{}` are."""
    if not dialect.is_printf and _UNNUMBERED_FIELD.search(code):
        return True
    return any(map(printf.takes_next_argument, printf.conversions_in(code, dialect.is_printf)))


class _Parser:
    """A reader of one string, with a method for each kind of token that is more than a word."""

    def __init__(self, string: str, dialect: Dialect, outer_codes: Sequence[Code]) -> None:
        self._string = string
        self._dialect = dialect
        self._outer_codes = outer_codes
        self._markup: set[Code] = set()  # the OPENs and CLOSEs that are the string's own
        self._done = 0
        self.entities: dict[str, str] = {}  # the string's spelling of each character for which it has an entity

    def parts(self) -> list[Part]:
        """Read the whole string."""
        parts: list[Part] = []
        ends = [0]

        def add(part: Part) -> None:
            if part:
                parts.append(part)
                ends.append(self._done)

        def add_text(stop: int) -> None:
            text = self._string[self._done : stop]
            self._done = stop
            add(text)

        add(self._line_marker())
        while token := next_token(self._string, self._done, self._dialect):
            add_text(token.start)
            self._done = token.stop
            text = self._string[token.start : token.stop]
            add(self._part(token, text))
            if token.name == "space" and "\n" in text:
                add(self._line_marker())
        add_text(len(self._string))
        spellings = [self._string[start:stop] for start, stop in pairwise(ends)]
        return joined_text(well_paired(with_pairs_settled(parts, self._markup.__contains__, spellings)))

    def _part(self, token: Token, text: str) -> Part:
        """Return what a token stands for."""
        match token.name:
            case "slot":
                outer = self._outer_codes[int(text[1:-1])]
                return Code(outer.kind, text, f"{SLOT_START}{outer.name}")
            case "percent":
                return "%"
            case "brace":
                return self._braces(token, text)
            case "entity":
                return self._entity(text)
            case "apostrophes":
                return self._apostrophes()
            case "space":
                return Code(self._kind_of_space(token, text), text)
            case "tag" if self._dialect.has_markup:
                return self._own(tag_code(text, partial(text_from, dialect=replace(self._dialect, has_markup=False))))
            case "link_start":
                return self._own(Code(Kind.OPEN, text, LINK))
            case "link_end" | "bracket_end":
                return self._own(Code(Kind.CLOSE, text, LINK))
            case "emphasis":
                opens = not self._string[token.start - 1 : token.start].strip("([\"'\u201c \n\t")
                return self._own(Code(Kind.OPEN if opens else Kind.CLOSE, text, text))
        return Code(_KINDS.get(token.name, Kind.WORD), text)

    def _own(self, code: Code) -> Code:
        """Note a code that may turn out to have no partner, and return it."""
        if code.kind in (Kind.OPEN, Kind.CLOSE):
            self._markup.add(code)
        return code

    def _line_marker(self) -> Part:
        """Read the indent and the list's or heading's marks that a line begins with, if it has any."""
        marker = _LINE_MARKER.match(self._string, self._done)
        if not (marker and marker[0].strip()) or self._dialect.depth:
            return ""
        self._done = marker.end()
        return Code(Kind.BREAK, marker[0])

    def _kind_of_space(self, token: Token, text: str) -> Kind:
        """Return whether some white space lies within a sentence, as where a long line was wrapped, or ends one."""
        if text.count("\n") != 1:
            return Kind.SPACE if len(text) == 2 and "\t" not in text and "\n" not in text else Kind.BREAK
        goes_on = self._string[token.stop : token.stop + 1].islower()
        return (
            Kind.SPACE if goes_on and self._string[token.start - 1 : token.start] not in _SENTENCE_ENDS else Kind.BREAK
        )

    def _entity(self, text: str) -> Part:
        """Return an entity's character, or a code for one that only the program knows."""
        character = html.unescape(text)
        if len(character) != 1 or not self._dialect.has_markup or not (character.isprintable() or character == "\xa0"):
            return Code(Kind.WORD, text)
        self.entities[character] = text
        return character

    def _apostrophes(self) -> str:
        """Return what two apostrophes stand for. In a message with arguments, that is one."""
        if not (self._closing or self._dialect.depth):
            return "''"
        self.entities["'"] = "''"
        return "'"

    @cached_property
    def _closing(self) -> dict[int, int]:
        return icu.matching_braces(self._string)

    def _braces(self, token: Token, text: str) -> Code:
        """Read up to the brace that closes this one, and return all of that as one code."""
        opening = token.stop - 1
        if opening not in self._closing:
            return Code(Kind.WORD if text.startswith("'") else Kind.BREAK, text)
        self._done = self._closing[opening] + 1
        whole = self._string[token.start : self._done]
        content: Piece | None = None
        if text == "{" and self._dialect.depth < DEEPEST_BRANCH:
            content = icu.with_branches(self._string, opening, self._closing, self._branch)
        kind = Kind.BREAK if _TEMPLATE_STATEMENT.match(whole) else Kind.WORD
        return Code(Kind.POINT if whole.startswith("{\\") else kind, content or whole)  # a subtitle's style

    def _branch(self, string: str, is_of_number: bool) -> Segment:
        """Parse the text of one of an ICU argument's branches."""
        outer = self._dialect
        dialect = replace(outer, has_number_sign=is_of_number or outer.has_number_sign, depth=outer.depth + 1)
        return segment_from(string, dialect, self._outer_codes)
