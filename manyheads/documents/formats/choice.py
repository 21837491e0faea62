"""The table of formats, and whether an input is to come back as a file of its own kind or as lines."""

import re
from pathlib import Path
from pkgutil import resolve_name

from manyheads.data.corpora.foreign import NOT_READ
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import BY_SUFFIX, first_bytes
from manyheads.documents.formats.base import FileFormat
from manyheads.errors import UserError

FORMATS = {
    "markdown": "markdown:Markdown",
    "html": "html:Html",
    "xliff": "xliff:Xliff",
    "po": "po:Po",
    "json": "json_strings:JsonStrings",
    "srt": "subtitles:Srt",
    "vtt": "subtitles:WebVtt",
    "tsv": "tables:Tsv",
    "csv": "tables:Csv",
    "jsonl": "json_lines:JsonLines",
}
# Besides those of the formats and the corpora, the suffixes that promise more than lines of text.
_OTHER_SUFFIXES = {".doc", ".properties", ".resx", ".strings", ".tar", ".tbx", ".tgz", ".yaml", ".yml", ".zip"}
_OTHER_SUFFIXES |= {".adoc", ".dita", ".ftl", ".ini", ".ipynb", ".mdx", ".rst", ".svg", ".tex", ".toml", ".xcstrings"}


def format_named(name: str) -> type[FileFormat]:
    """Return the format of this name."""
    if name not in FORMATS:
        raise UserError(f"the format {name} must be one of {', '.join(FORMATS)}")
    return resolve_name(f"manyheads.documents.formats.{FORMATS[name]}")


def format_by_suffix(file: Input) -> str | None:
    """Return the name of the format that a file's suffix promises, if it is one of these."""
    suffix = file.name.suffix
    if suffix in ("", ".txt"):  # which spares most commands the imports
        return None
    return next((name for name in FORMATS if suffix in format_named(name).suffixes), None)


def format_of_document(input: Path | None, stated: str | None, output: Path | None) -> type[FileFormat] | None:
    """Return the format in which the input comes back, or None if it is answered line by line."""
    file = Input(input) if input and input.is_file() else None
    name = stated or (file and _format_of_file(file))
    if not name or name not in FORMATS:
        return None
    kind = format_named(name)
    is_asked_for = output and _is_of_kind(output, name, input)
    return kind if is_asked_for or not (file and kind.is_corpus(file)) else None


def _format_of_file(file: Input) -> str | None:
    """Return the format of a file by its suffix and, where that may mean two, by its start."""
    if file.name.suffix == ".xml":
        return "xliff" if b"<xliff" in first_bytes(file) else None
    has_two_objects = file.name.suffix == ".json" and re.match(rb"[^{\[]*\{[^\n]*\}\s*\n\s*\{", first_bytes(file))
    return "jsonl" if has_two_objects else format_by_suffix(file)


def _is_of_kind(output: Path, name: str, input: Path | None) -> bool:
    """Return whether an output's suffix is one of this format's, or is the input's own and promises a format."""
    file = Input(output)
    is_like_input = input and file.name.suffix == Input(input).name.suffix and _promises_a_format(file)
    return bool(is_like_input) or format_by_suffix(file) == name


def _promises_a_format(file: Input) -> bool:
    suffix = file.name.suffix
    return suffix in BY_SUFFIX or suffix in NOT_READ or suffix in _OTHER_SUFFIXES or bool(format_by_suffix(file))


def check_suffix(output: Path | None, allowed: tuple[str, ...], content: str, advice: str) -> None:
    """Refuse an output whose suffix promises a format, unless it is `allowed`. `content` says what it would hold."""
    file = Input(output) if output else None
    if file and _promises_a_format(file) and file.name.suffix not in allowed:
        raise UserError(f"{output} would hold {content}, which its suffix belies. {advice}")
