"""HTML pages and fragments. The text between blocks is translated, and so are the attributes that people read."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from html.parser import HTMLParser
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from manyheads.data.corpora.languages import is_other_language
from manyheads.data.corpora.text import unescaped_html
from manyheads.documents import tags
from manyheads.documents.formats.base import Edit, FileFormat
from manyheads.documents.formats.html_templates import between_templates, has_markup_in_a_template, without_templates
from manyheads.documents.passages import Code, Kind, Part, Piece, as_plain_text
from manyheads.documents.strings.markup import kind_of_empty, with_translated_attributes
from manyheads.documents.strings.parser import text_from

_WHITE_SPACE = re.compile(r"([ \t\r\n\f]{2,}|[\t\r\n\f])")
# The elements whose end tags may be left out, and the start tags that then end them.
_ENDED_BY = {
    "p": tags.BLOCKS - {"br", "button", "iframe", "link", "meta", "script", "select", "style", "textarea"},
    "li": {"li"},
    "dt": {"dt", "dd"},
    "dd": {"dt", "dd"},
    "option": {"option", "optgroup"},
    "td": {"td", "th", "tr"},
    "th": {"td", "th", "tr"},
    "tr": {"tr"},
    "head": {"body"},
}


class Html(FileFormat):
    """A page, or a part of one."""

    suffixes = (".html", ".htm", ".xhtml")
    is_one_text = True

    def edits(self, text: str, origin: object) -> Iterator[Edit]:
        # A browser would not take a page for UTF-8 that does not say so. One in ASCII therefore stays in ASCII.
        stays_ascii = text.isascii() and bool(re.search("(?i)<html", text)) and not re.search("(?i)charset|<.xml", text)
        return Page(self.languages[1], stays_ascii).edits(text, 0)


class _Token(NamedTuple):
    """One token of a page: "start" or "end" for a tag, "text", or "other"."""

    kind: str
    start: int
    stop: int


class _Tokenizer(HTMLParser):
    """The standard library's parser, which here only notes where each token begins."""

    def __init__(self, text: str) -> None:
        super().__init__()
        last_tag_end = text.rfind(">") + 1  # the parser would look for the end of each later < anew
        text = text[:last_tag_end] + text[last_tag_end:].replace("<", "x")
        text = text.replace("&#", "&x")  # it would fail on a number of thousands of digits
        self._line_starts = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
        self._starts: list[tuple[str, int]] = []
        self.feed(text)
        self.close()
        bounds = pairwise([*self._starts, ("", len(text))])
        self.tokens = [_Token(kind, start, stop) for (kind, start), (_, stop) in bounds]

    def _note(self, kind: str) -> None:
        line, column = self.getpos()
        if kind != "text" or not self._starts or self._starts[-1][0] != "text":
            self._starts.append((kind, self._line_starts[line - 1] + column))

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self._note("start")
        if tag in ("textarea", "xmp"):  # whose content has no tags
            self.set_cdata_mode(tag)

    def handle_startendtag(self, tag: str, attrs: Any) -> None:
        self._note("start")

    def handle_endtag(self, _: str) -> None:
        self._note("end")

    def handle_data(self, _: str) -> None:
        self._note("text")

    def handle_comment(self, _: str) -> None:
        self._note("other")

    def handle_decl(self, _: str) -> None:
        self._note("other")

    def handle_pi(self, _: str) -> None:
        self._note("other")

    def unknown_decl(self, _: str) -> None:
        self._note("other")

    def parse_marked_section(self, start: int, _report: bool = True) -> int:
        """Take `<![` for the start of a comment, as browsers do. Some versions of Python raise for an unknown one."""
        return self.parse_bogus_comment(start)


class Page:
    """A reader of HTML, which may come in several stretches. It knows which elements are open."""

    def __init__(self, lang: str | None, stays_ascii: bool = False) -> None:
        self._lang = lang
        self._stays_ascii = stays_ascii
        self._open: list[tuple[str, bool]] = []  # each element's name, and whether its content is translated
        self._open_names: Counter[str] = Counter()

    @property
    def is_translated(self) -> bool:
        """Whether text at this point is to be translated."""
        return self._open[-1][1] if self._open else True

    def edits(self, text: str, offset: int) -> Iterator[Edit]:
        """Yield the edits of a stretch of HTML that begins at `offset` in its file."""
        run: list[Part] = []  # since the last block's tag
        kept: list[str] = []  # the tokens of an element within the run that is not translated
        start = 0
        for token in [*_Tokenizer(without_templates(text)).tokens, _Token("", len(text), len(text))]:
            raw = text[token.start : token.stop]
            name = tags.name_of(raw) if token.kind in ("start", "end") else ""
            is_translated = self._take_in(token.kind, name, raw)
            ends_run = name in tags.BLOCKS or not token.kind or raw.lower().startswith(("<!doctype", "<?xml"))
            if kept and (is_translated or ends_run):
                run.append(Code(Kind.WORD, "".join(kept)))
                kept = []
            if ends_run:
                original = text[start : token.start]
                if original.strip():
                    write = partial(_as_html, "&nbsp;" in original, self._stays_ascii)
                    yield Edit(offset + start, offset + token.start, [text_from(run, original, write)])
                tag = self._block_tag(raw, name, is_translated) if token.kind != "end" else raw
                if tag != raw:
                    yield Edit(offset + token.start, offset + token.stop, [tag])
                run = []
                start = token.stop
            elif is_translated:
                run += _parts_of(token.kind, name, raw)
            else:
                kept.append(raw)

    def _take_in(self, kind: str, name: str, raw: str) -> bool:
        """Open or close a tag's element, and return whether the token lies in what is translated."""
        is_translated = self.is_translated
        if kind == "end" and self._open_names[name]:
            while self._open[-1][0] != name:
                self._close()
            is_translated = self.is_translated
            self._close()
        elif kind == "start":
            while self._open and name in _ENDED_BY.get(self._open[-1][0], ()):
                self._close()
            wish = tags.translation_wish(raw)
            is_translated = self.is_translated if wish is None else wish
            if name not in tags.VOID and not tags.is_self_closing(raw):
                self._open.append((name, is_translated))
                self._open_names[name] += 1
        return is_translated

    def _close(self) -> None:
        name, _ = self._open.pop()
        self._open_names[name] -= 1

    def _block_tag(self, tag: str, name: str, is_translated: bool) -> Piece:
        """Return a block's start tag with its attributes translated, and with the new language and encoding."""
        if tag.startswith("<?xml"):
            return tags.declaring_utf_8(tag)
        values = tags.values_of(tag)
        if name == "html" and self._lang:
            for attribute in ("lang", "xml:lang"):
                if is_other_language(values.get(attribute), self._lang):
                    tag = tags.with_attribute(tag, attribute, self._lang)
        if name == "meta" and values.get("charset", "utf-8").lower() != "utf-8":
            return tags.with_attribute(tag, "charset", "utf-8")
        if name == "meta" and values.get("http-equiv", "").lower() == "content-type":
            is_utf_8 = "utf-8" in values.get("content", "").lower()
            return tag if is_utf_8 else tags.with_attribute(tag, "content", "text/html; charset=utf-8")
        has_text = is_translated or (name == "textarea" and values.get("translate") != "no")  # it has a placeholder
        return _with_attributes(tag) if name and has_text else tag


def _parts_of(kind: str, name: str, raw: str) -> list[Part]:
    """Return the parts of one token within a run of text."""
    if kind == "text":
        return [part for piece in between_templates(raw) for part in _words_in(piece)]
    if kind == "end":
        return [Code(Kind.CLOSE, raw, name)]
    if kind == "other":  # such as a comment
        return [Code(Kind.BREAK, raw)]
    is_empty = name in tags.VOID or tags.is_self_closing(raw)
    return [Code(kind_of_empty(name) if is_empty else Kind.OPEN, _with_attributes(raw), name)]


def _words_in(piece: Part) -> list[Part]:
    """Return some text without its escapes, and with a code for each line break or run of spaces."""
    if isinstance(piece, Code):
        return [piece]
    pieces = _WHITE_SPACE.split(piece)
    return [Code(Kind.SPACE, text) if place % 2 else unescaped_html(text) for place, text in enumerate(pieces)]


def _with_attributes(tag: str) -> Piece:
    """Return a start tag with its attributes translated, unless to escape them would change a template's code."""
    return tag if has_markup_in_a_template(tag) else with_translated_attributes(tag, text_from)


def _as_html(names_nbsp: bool, stays_ascii: bool, parts: list[Part]) -> str:
    """Return some parts as HTML, in which a model's words can only be text."""
    written = as_plain_text(html.escape(part, quote=False) if isinstance(part, str) else part for part in parts)
    written = written.replace("\xa0", "&nbsp;") if names_nbsp else written
    return written.encode("ascii", "xmlcharrefreplace").decode() if stays_ascii else written
