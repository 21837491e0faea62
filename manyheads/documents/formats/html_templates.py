"""The code of a template within HTML: that of Jinja, Liquid, Handlebars, Vue, PHP, ERB and their like."""

import re
from collections.abc import Iterator

from manyheads.documents.passages import Code, Kind

_INSIDE = r"(?:(?!</(?:script|style)|\{\{|<%|\{%).)"
_TEMPLATE = re.compile(
    rf"(?s)\{{\{{\{{?{_INSIDE}{{0,1000}}?\}}\}}\}}?|\{{%{_INSIDE}{{0,1000}}?%\}}|<%{_INSIDE}{{0,4000}}?%>"
    r"|<\?(?:php\b|=).*?(?:\?>|\Z)"
)
_EXPRESSION = re.compile(r"<[?%]=|\{\{(?!-?\s*(?:[#/^]|else\b|end\b|if\b|range\b|with\b))")


def without_templates(text: str) -> str:
    """Return a text of the same length, in which no template's code can be taken for HTML."""
    return _TEMPLATE.sub(lambda found: "x" * len(found[0]), text)


def has_markup_in_a_template(text: str) -> bool:
    """Return whether a text has code with a character that HTML would escape."""
    return any(re.search("[<>&\"']", code) for code in _TEMPLATE.findall(text))


def between_templates(text: str) -> Iterator[str | Code]:
    """Yield some text with a code for each expression, which stands as a word, and for each statement."""
    done = 0
    for found in _TEMPLATE.finditer(text):
        yield text[done : found.start()]
        yield Code(Kind.WORD if _EXPRESSION.match(found[0]) else Kind.BREAK, found[0])
        done = found.end()
    yield text[done:]
