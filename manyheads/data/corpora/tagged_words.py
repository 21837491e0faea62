"""The columns of words with a tag each, as tagging and parsing read them."""

import re
from collections.abc import Sequence
from itertools import islice

from manyheads.config.corpora import Format, Reading
from manyheads.data.corpora.columns import Role, Side
from manyheads.data.corpora.conll import looks_like_conll
from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.rows import format_by_name
from manyheads.data.corpora.text import read_lines

_FIRST_LINES = 500


def _find_format(file: Input, sides: Sequence[Side], reading: Reading) -> Format | None:
    """Tell CoNLL and trees by their first lines, since they come under any name."""
    if format_by_name(file, sides) not in ("text", "tsv"):
        return None
    head = list(islice(read_lines(file, reading.encoding), _FIRST_LINES))
    if re.match(r"\s*\([^\s()]*\s*\(", "\n".join(head)):
        return "trees"
    has_no_table = len(sides) > 1 and not any("\t" in line or "," in line for line in head)
    return "conll" if has_no_table or looks_like_conll(head) else None


WORDS = Role("words", {"tokens", "text", "sentence"}, content="words", find_format=_find_format)
TAGS = Role("tags", {"labels", "ner_tags", "pos_tags", "ner", "upos"}, content="tags", is_input=False)
