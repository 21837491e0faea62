"""The YAML at the head of a Markdown file. The values that a site shows are translated."""

import json
from collections.abc import Iterator
from contextlib import suppress

import yaml

from manyheads.documents.formats.base import HALF_A_CHARACTER, Edit
from manyheads.documents.passages import Part, as_plain_text
from manyheads.documents.strings.dialect import ANY_STRING
from manyheads.documents.strings.parser import text_from

_SHOWN = ("title", "subtitle", "description", "summary")


def front_matter_edits(text: str, offset: int) -> Iterator[Edit]:
    """Yield the edits of some YAML that begins at `offset` in its file. What is no mapping stays as it is."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        start = value.start_mark.index
        original = text[start : value.end_mark.index].rstrip()
        is_own_text = (
            value.tag.endswith(":str") and start > key.start_mark.index and not original.startswith(("&", "!"))
        )
        if key.value in _SHOWN and is_own_text and not HALF_A_CHARACTER.search(value.value):
            translated = text_from([value.value], original, _as_yaml, ANY_STRING)
            yield Edit(offset + start, offset + start + len(original), [translated])


def _as_yaml(parts: list[Part]) -> str:
    """Return some parts as one line of YAML, in quotes unless they mean the same without."""
    text = as_plain_text(parts)
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if "\n" not in text and yaml.safe_load(f"key: {text}") == {"key": text}:
            return text
    return json.dumps(text, ensure_ascii=False)
