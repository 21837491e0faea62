"""Files that are not in a format that is read here, or not in the one that their name says.

Read as lines of text, each would give time codes, markup or bytes in place of sentences.
"""

import re
from collections.abc import Iterator
from itertools import chain, islice

from manyheads.data.corpora.inputs import Input
from manyheads.errors import UserError

_SUBTITLES = "holds subtitles of a kind that is not read. Convert them to SRT or WebVTT"
NOT_READ = {
    **dict.fromkeys([".ass", ".ssa", ".sbv", ".ttml", ".dfxp"], _SUBTITLES),
    ".mo": "is a compiled gettext catalogue, which is not read. Turn it into a PO file with msgunfmt",
    **dict.fromkeys(
        [".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"],
        "is a spreadsheet (xlsx or the like), which is not read. Save its sheet as CSV in UTF-8",
    ),
    **dict.fromkeys(
        [".docx", ".odt", ".rtf", ".pdf", ".pptx", ".epub"],
        "is a formatted document, which is not read. Save it as text with one sentence a line",
    ),
    **dict.fromkeys([".7z", ".rar"], "is a kind of archive that is not read. Unpack it first"),
}
_TIME = r"(\d+:)?\d+:\d\d[,.]\d+"
_BY_START = {
    rf"WEBVTT\b|(\d+\s*\n)?{_TIME} *--> *{_TIME}": "holds subtitles. Set its format to srt or vtt",
    r"\[Script Info]": _SUBTITLES,
    r'(#.*\n\s*+)*+(msgctxt ".*\n)?msgid ".*\n(".*\n)*msg(str|id_plural)': "is a gettext PO file. Set its format to po",
    r"<\?xml\s|<(tmx|xliff|srcset|refset|tstset)\s": "is XML. If it is TMX, XLIFF or SGML, set its format",
    r"(?i)<!doctype html|<html[\s>]": "is a web page, which is not read. Did a download fail?",
    r"version https://git-lfs": "is a Git LFS pointer, and not the file itself. Run `git lfs pull`",
}
_FIRST_LINES = 40


def refuse_by_name(file: Input) -> None:
    """Refuse a file whose suffix shows a format that is not read, such as a spreadsheet."""
    if reason := NOT_READ.get(file.name.suffix):
        raise UserError(f"{file} {reason}")


def plain_lines(file: Input, lines: Iterator[str]) -> Iterator[str]:
    """Yield the same lines, but refuse the file if the first ones show another format than plain text."""
    head = list(islice(lines, _FIRST_LINES))
    start = "\n".join(line[:200] for line in head).lstrip()
    for pattern, reason in _BY_START.items():
        if re.match(pattern, start):
            raise UserError(f"{file} {reason}. To read it as it is, set its format to text or tsv")
    yield from chain(head, lines)
