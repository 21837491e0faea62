"""SRT and WebVTT subtitles. A sentence that runs over several cues is translated whole, and shared out among them."""

import html
import re
from collections.abc import Iterator
from typing import ClassVar

from manyheads.data.corpora.subtitles import VTT_TAG, Cue, cues_of
from manyheads.data.corpora.text import unescaped_html
from manyheads.documents.formats.base import Edit, FileFormat
from manyheads.documents.passages import Code, Kind, Part, as_plain_text
from manyheads.documents.strings.dialect import ANY_STRING, PROSE, Dialect
from manyheads.documents.strings.parser import text_from

_MOST_CUES_A_SENTENCE = 5
_LONGEST_PAUSE = 3.0  # seconds, within a sentence
_LINE_BREAK = re.compile(
    r"((?<![ \t])[ \t]*+[\r\n]\s*(?:[-\u2013\u2014] ?)?|\A[-\u2013\u2014] ?)"
)  # with a new speaker's dash


class Srt(FileFormat):
    """SubRip subtitles, which have a few tags and no escapes."""

    suffixes: ClassVar[tuple[str, ...]] = (".srt",)
    is_one_text = True
    is_vtt: ClassVar[bool] = False
    dialect: ClassVar[Dialect] = ANY_STRING

    def edits(self, text: str, origin: object) -> Iterator[Edit]:
        for cues in _sentences(text, cues_of(text, origin, self.is_vtt)):
            parts: list[Part] = []
            done = cues[0].start
            for cue in cues:
                parts += [Code(Kind.SPACE, text[done : cue.start])] if parts else []
                for place, piece in enumerate(_LINE_BREAK.split(text[cue.start : cue.stop])):
                    parts += (
                        [Code(Kind.SPACE if piece.isspace() else Kind.BREAK, piece)]
                        if place % 2
                        else self._parts(piece)
                    )
                done = cue.stop
            original = text[cues[0].start : done]
            yield Edit(cues[0].start, done, [text_from(parts, original, self._spelt, self.dialect)])

    def _parts(self, line: str) -> list[Part]:
        """Return the words and the tags of one line of a cue."""
        return [line]

    def _spelt(self, parts: list[Part]) -> str | None:
        """Return the text of some cues. An arrow in it would be taken for the times of a new one."""
        return as_plain_text(
            re.sub("(?<!-)-{2,}+>", "\u2192", part) if isinstance(part, str) else part for part in parts
        )


class WebVtt(Srt):
    """WebVTT subtitles, in which `<` always begins a tag."""

    suffixes = (".vtt",)
    is_vtt = True
    dialect = PROSE

    def _parts(self, line: str) -> list[Part]:
        parts: list[Part] = []
        done = 0
        for tag in VTT_TAG.finditer(line):
            is_time = tag[2][:1].isdigit()
            kind = Kind.POINT if is_time else Kind.CLOSE if tag[1] else Kind.OPEN
            parts += [
                unescaped_html(line[done : tag.start()]),
                Code(Kind.BREAK if tag[2] == "v" else kind, tag[0], tag[2]),
            ]
            done = tag.end()
        return [*parts, unescaped_html(line[done:])]

    def _spelt(self, parts: list[Part]) -> str | None:
        return as_plain_text(html.escape(part, quote=False) if isinstance(part, str) else part for part in parts)


def _sentences(text: str, cues: Iterator[Cue]) -> Iterator[list[Cue]]:
    """Yield the cues that have text, in runs through which one sentence goes on. A tag must stay within its cue."""
    run: list[Cue] = []
    for cue in cues:
        said = text[cue.start : cue.stop]
        before = text[run[-1].start : run[-1].stop].rstrip() if run else ""
        goes_on = (before[-1:].isalnum() or before.endswith(",")) and said[:1].islower()
        goes_on = goes_on and cue.begins - run[-1].ends <= _LONGEST_PAUSE
        if run and not (goes_on and len(run) < _MOST_CUES_A_SENTENCE and not re.search(r"[<{\[*_]", before + said)):
            yield run
            run = []
        run += [cue] if said else []
    if run:
        yield run
