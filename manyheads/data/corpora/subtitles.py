"""SRT and WebVTT files: their cues, with the place of each one's text. Two whose cues agree are a corpus."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.text import read_whole, single_spaced, unescaped_html
from manyheads.errors import UserError
from manyheads.wording import shortened

ARROW = "-->"
VTT_TAG = re.compile(r"<(/?)([^\s.>]*)[^>]*>")
_SRT_TAG = re.compile(r"(?i)</?(?:[biu]|font)\b[^<>]*>|\{\\[^{}]*\}")
_TIME = r"(?:([0-9]{1,6}):)?([0-9]{1,2}):([0-9]{1,2})[,.]([0-9]{1,3})"
_TIMING = re.compile(rf"\s*{_TIME}\s*{ARROW}\s*{_TIME}(?!\S)")
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\n|\r|\Z)")
_LEAST_OVERLAP = 0.5  # of the time that either of two cues is shown


class Cue(NamedTuple):
    """One subtitle: when it is shown, in seconds, and where its text lies in the file."""

    line: int  # of its times
    begins: float
    ends: float
    start: int
    stop: int


def cues_of(text: str, origin: object, is_vtt: bool) -> Iterator[Cue]:
    """Yield the cues of a file. In WebVTT a blank line ends a cue's text; in SRT only the next cue does."""
    lines = list(_LINE.finditer(text))
    timings = [
        number for number, line in enumerate(lines) if ARROW in line[1] and (is_vtt or line[1].lstrip()[0].isdigit())
    ]
    if is_vtt and not text.lstrip().startswith("WEBVTT"):
        raise UserError(f"{origin} does not begin with WEBVTT, as a WebVTT file must")
    if not (is_vtt or timings) and text.strip():
        raise UserError(f"{origin} has no line of times, such as 00:00:01,000 {ARROW} 00:00:02,000")
    for number, following in zip(timings, [*timings[1:], len(lines)], strict=False):
        timing = _TIMING.match(lines[number][1])
        if not timing:
            raise UserError(f"{origin}, line {number + 1}: cannot read the times {shortened(lines[number][1])!r}")
        body = lines[number + 1 : following]
        if is_vtt:
            body = body[: next((index for index, line in enumerate(body) if not line[1]), None)]
        body = [line for line in body if line[1].strip()]
        if not is_vtt and following < len(lines) and body and body[-1][1].strip("\ufeff \t").isdigit():
            body.pop()  # it is the next cue's number
        span = (body[0].start(), body[-1].end(1)) if body else (lines[number].end(), lines[number].end())
        yield Cue(number + 1, _seconds(timing.groups()[:4]), _seconds(timing.groups()[4:]), *span)


def _seconds(fields: Sequence[str | None]) -> float:
    hours, minutes, seconds, fraction = fields
    return 3600 * int(hours or 0) + 60 * int(minutes or 0) + float(f"{seconds}.{fraction}")


def subtitle_rows(file: Input, encoding: str | None, is_vtt: bool) -> Iterator[Placed]:
    """Yield the text of each cue, on one line and without its tags."""
    text = read_whole(file, encoding)
    for cue in cues_of(text, file, is_vtt):
        said = text[cue.start : cue.stop]
        plain = unescaped_html(VTT_TAG.sub("", said)) if is_vtt else _SRT_TAG.sub("", said)
        yield Place(file, f"line {cue.line}"), (single_spaced(plain),)


def check_cues_agree(files: Sequence[tuple[Input, bool]], encoding: str | None) -> None:
    """Refuse subtitle files, each given with whether it is WebVTT, unless their cues are shown together, one to one."""
    for cues in zip_longest(*(cues_of(read_whole(file, encoding), file, is_vtt) for file, is_vtt in files)):
        if None in cues or not _are_together(cues):
            places = " but ".join(
                f"{file} has a cue from {cue.begins:g} to {cue.ends:g} s (line {cue.line})"
                if cue
                else f"{file} has ended"
                for (file, _), cue in zip(files, cues, strict=True)
            )
            raise UserError(
                f"at the same point, {places}. Subtitles are a corpus only if their cues agree: align them first"
            )


def _are_together(cues: Sequence[Cue]) -> bool:
    """Return whether these cues are mostly shown at the same time."""
    beginnings = [cue.begins for cue in cues]
    endings = [cue.ends for cue in cues]
    return min(endings) - max(beginnings) >= _LEAST_OVERLAP * (max(endings) - min(beginnings))
