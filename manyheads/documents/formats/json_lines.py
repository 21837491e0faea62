"""JSON Lines, which come back with a field of translations added. They are read a line at a time."""

import json
from collections.abc import Iterator

from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.records import json_object, select
from manyheads.documents.formats.base import byte_order_mark
from manyheads.documents.formats.tables import Rows
from manyheads.documents.passages import Part, Passage, as_plain_text
from manyheads.documents.strings.dialect import ANY_STRING
from manyheads.documents.strings.parser import text_from


class JsonLines(Rows):
    """A file with one JSON object on each line."""

    suffixes = (".jsonl", ".ndjson")

    def passages(self, file: Input) -> Iterator[Passage]:
        yield Passage([byte_order_mark(file)])
        side = None
        for number, line in enumerate(self.lines_with_ends(file), 1):
            if not line.strip():
                yield Passage([line], number)
                continue
            fields = json_object(line.lstrip("\ufeff"), f"{file}, line {number}")
            side = side or self.side_among(list(fields))
            ((_, (source,)),) = select(file, [(f"line {number}", fields)], [side])
            key = json.dumps(self.new_name([name.partition(".")[0] for name in fields]))
            end = len(line[: line.rindex("}")].rstrip())
            text = text_from([source], _as_json([source]), _as_json, ANY_STRING)
            yield Passage([f"{line[:end]}, {key}: ", text, line[end:]], number)


def _as_json(parts: list[Part]) -> str:
    return json.dumps(as_plain_text(parts), ensure_ascii=False)
