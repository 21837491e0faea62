"""What site generators add to Markdown, and a parser of CommonMark would misread.

Each is overwritten, for the parser alone, with as many characters that it reads rightly. So every index stays true.
"""

import re

DOLLAR = "\ufdd2"  # for a dollar sign that opens no maths

_LONE_RETURN = re.compile(r"\r(?!\n)")
_NOT_LANGUAGE = re.compile(
    r"(?m)^::: [\w.]+[ \t]*\r?\n(?: {4}.*\n?)+"  # mkdocstrings, with its options
    r"|^import .{1,200} from ['\"].*"  # MDX
    r"|^\{[%{]<? *highlight\b(?s:.*?)(?:^\{[%{]<? *(?:end|/)highlight.*|\Z)"  # Jekyll and Hugo
)
# MkDocs' admonitions and tabs, whose content is indented as a list item's is.
_CONTAINER = re.compile(r'(?m)^( *+)((?:!!!|\?\?\?\+?) \w{3}|===\+? "..)[^\r\n]*')
_LIST_ITEM = "-   ***"
_MATHS = re.compile(r"\\\((?:\w|(?=[^\n]{0,200}[=+^_<>{])[^\n`|]{1,200}?)\\\)")
_NO_MATHS = re.compile(r"(?<![\\$])\$(?=[0-9][0-9.,]*+[kM]? +[^\W\d]{2}|[A-Z][A-Z_]{2})")  # a price or a variable


def for_the_parser(text: str) -> str:
    """Return a text of the same length, in which these extensions are plain Markdown."""
    text = _LONE_RETURN.sub("\n", text)
    text = _NOT_LANGUAGE.sub(lambda found: blanked(found[0]), text)
    text = _CONTAINER.sub(lambda found: (found[1] + _LIST_ITEM).ljust(len(found[0])), text)
    text = _NO_MATHS.sub(DOLLAR, text)
    return _MATHS.sub(lambda found: f"${'x' * (len(found[0]) - 2)}$", text)


def blanked(text: str) -> str:
    """Return as many characters, which make empty lines."""
    return re.sub(r"[^\n]", " ", text)
