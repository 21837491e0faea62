"""Formats whose rows have named fields: JSON, JSON Lines, Parquet and WebDataset."""

import json
import logging
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import ijson

from manyheads.data.corpora.columns import Content, Side, choose, not_found, with_alternatives
from manyheads.data.corpora.conversations import as_cell, checked_messages
from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.text import MAX_LINE_CHARACTERS, one_word, read_chunks, read_lines
from manyheads.errors import UserError
from manyheads.files import cache_folder
from manyheads.wording import plural

log = logging.getLogger(__name__)

Record = tuple[str, dict[str, Any]]  # where it is in its file, and its fields

_PARQUET_ROWS = 256
_DEEPEST_JSON = 256
_NESTING = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}


def select(file: Input, records: Iterable[Record], sides: Sequence[Side], may_lack: bool = False) -> Iterator[Placed]:
    """Yield each record's texts for these sides, with its place. Refuse a record that lacks a side.

    With `may_lack`, such a record is left out with a warning, unless all are.
    """

    @lru_cache(maxsize=256)
    def keys_among(names: tuple[str, ...]) -> list[str]:
        return [names[place] for place in choose(names, sides, str(file)) or []]

    whole = 0
    lacking = 0
    refusal = None
    first_lacking = ""
    for where, fields in records:
        if keys := keys_among(tuple(fields)):
            whole += 1
            yield _row([fields[key] for key in keys], keys, sides, Place(file, where))
            continue
        lacking += 1
        first_lacking = first_lacking or where
        refusal = refusal or not_found(list(fields), sides, f"{file}, {where}")
        if not may_lack:
            raise refusal
    if refusal and not whole:
        raise refusal
    if lacking:
        log.warning(
            "%s: %d of its %d segments lack one of the sides, and are left out, such as the one at %s",
            file,
            lacking,
            whole + lacking,
            first_lacking,
        )


def _row(values: Sequence[Any], keys: Sequence[str], sides: Sequence[Side], place: Place) -> Placed:
    """Return the place, and the values of a record's fields as a row of texts."""
    cells = zip(values, keys, sides, strict=True)
    return place, tuple(_text(value, key, side.role.content, place) for value, key, side in cells)


def _text(value: Any, key: str, content: Content, place: Place) -> str:
    """Return a field as text. Whether it may be a list, and what that means, depends on the content that is wanted."""
    if value is None:
        return ""
    if isinstance(value, list) and content in ("words", "tags"):
        return " ".join(one_word(_text(item, key, "label", place)) for item in value)
    if isinstance(value, list) and content == "sentences":
        return " ".join(_text(item, key, "text", place) for item in value)
    if isinstance(value, list) and content in ("alternatives", "alternative numbers"):
        return with_alternatives(_text(item, key, "text", place) for item in value)
    if isinstance(value, list) and content == "conversation":
        value = as_cell(checked_messages(value, f"{place}, {key}")) if value else ""
    if isinstance(value, bool) and content == "label":
        return json.dumps(value)
    if isinstance(value, list | dict | bool):
        raise UserError(f"{place}: {key} is not text")
    try:
        text = value.decode("utf-8-sig") if isinstance(value, bytes) else str(value)
        text.encode()  # JSON can spell half of a surrogate pair
    except UnicodeError:
        raise UserError(f"{place}: {key} is not valid UTF-8") from None
    if len(text) > MAX_LINE_CHARACTERS:
        raise UserError(f"{place}: {key} is over the limit of {MAX_LINE_CHARACTERS:,} characters")
    return text


def _flat(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested fields as one level, with their keys joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def json_object(text: str | bytes, where: str) -> dict[str, Any]:
    """Return the flattened fields of a JSON object, or refuse text that is not one."""
    try:
        # Numbers stay as they were written.
        value = json.loads(text, strict=False, parse_int=str, parse_float=str)
        if isinstance(value, dict):
            return _flat(value)
        problem = f"it is a {type(value).__name__}"
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is nested too deeply, or is not UTF-8")
    raise UserError(f"{where} is not a whole JSON object: {problem}")


def json_lines(file: Input, encoding: str | None) -> Iterator[Record]:
    """Yield a record for each line of a JSON Lines file that is not blank."""
    for number, line in enumerate(read_lines(file, encoding), 1):
        if line.strip():
            yield f"line {number}", json_object(line, f"{file}, line {number}")


def json_array(file: Input, encoding: str | None, sides: Sequence[Side]) -> Iterator[Record]:
    """Yield a record for each item of a file that is one JSON array.

    Its items are objects; or lists, as the rows of a table with no header; or texts, for a single side.
    """
    number = 0
    try:
        for number, item in enumerate(_items(file, encoding), 1):
            if isinstance(item, dict):
                yield f"item {number}", _flat(item)
                continue
            cells = item if isinstance(item, list) and [side.role.content for side in sides] != ["words"] else [item]
            is_in_order = len(cells) == len(sides) and not any(side.column for side in sides)
            names = [side.role.name for side in sides] if is_in_order else map(str, range(1, len(cells) + 1))
            yield f"item {number}", dict(zip(names, cells, strict=True))
    except (ijson.JSONError, RecursionError, UnicodeError) as error:
        problem = str(error).splitlines()[0] if isinstance(error, ijson.JSONError) else "it cannot be decoded"
        raise UserError(f"{file} is not one whole JSON array, after {plural(number, 'item')}: {problem}") from None


def _fed(parser: Any, file: Input, encoding: str | None) -> Iterator[int]:
    """Give one of ijson's parsers the file a chunk at a time, and yield each chunk's length."""
    for text in chain(filter(None, read_chunks(file, encoding)), [""]):
        if text:
            parser.send(text.encode())
        else:
            parser.close()
        yield len(text)


def _items(file: Input, encoding: str | None) -> Iterator[Any]:
    """Yield the items of a file's JSON array one at a time, however long it is. Refuse one too large or too deep."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    builder = ijson.ObjectBuilder()
    size = 0
    depth = 0
    for characters in _fed(parser, file, encoding):
        size += characters
        for event, value in events:
            before = depth
            depth += _NESTING.get(event, 0)
            if depth > _DEEPEST_JSON:
                raise UserError(f"{file} is nested deeper than the limit of {_DEEPEST_JSON}")
            if not before and event != "start_array":
                raise UserError(f"{file} is not a JSON array. For an object a line, set `format: jsonl`")
            if before and depth:
                builder.event(event, value)
                if depth == 1:
                    yield builder.value
                    builder = ijson.ObjectBuilder()
                    size = 0
        events.clear()
        if size > 4 * MAX_LINE_CHARACTERS:
            raise UserError(f"{file} has an item over the limit of {4 * MAX_LINE_CHARACTERS:,} characters")


def json_items(file: Input, encoding: str | None, path: str) -> Iterator[Any]:
    """Yield the values of a JSON file that lie at `path`, which is in ijson's notation, one at a time."""
    items = ijson.sendable_list()
    parser = ijson.items_coro(items, path)
    try:
        for _ in _fed(parser, file, encoding):
            yield from items
            items.clear()
    except (ijson.JSONError, RecursionError, UnicodeError) as error:
        raise UserError(f"{file} is not whole JSON: {str(error).splitlines()[0]}") from None


def parquet_rows(file: Input, sides: Sequence[Side]) -> Iterator[Placed]:
    """Yield each row of a Parquet file as the texts of these sides, with its place."""
    import pyarrow.parquet

    with ExitStack() as stack:
        source: Any = stack.enter_context(file.open())
        if file.member is None and file.path.suffix.lower() == file.name.suffix:
            source = stack.enter_context(file.path.open("rb"))
        else:  # Parquet is read from its end
            cache_folder().mkdir(parents=True, exist_ok=True)
            copy = stack.enter_context(tempfile.TemporaryFile(dir=cache_folder()))
            shutil.copyfileobj(source, copy)
            source = copy
        try:
            size = 0
            number = 0
            for batch in pyarrow.parquet.ParquetFile(source).iter_batches(_PARQUET_ROWS):
                size += batch.nbytes
                file.check_expansion(size)
                table = pyarrow.Table.from_batches([batch]).flatten()
                if (places := choose(table.column_names, sides, str(file))) is None:
                    raise not_found(table.column_names, sides, str(file))
                keys = [table.column_names[place] for place in places]
                for row in zip(*(table.column(place).to_pylist() for place in places), strict=True):
                    number += 1
                    yield _row(row, keys, sides, Place(file, f"row {number}"))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(f"{file} is damaged, or is not Parquet: {error}") from None


def webdataset_samples(file: Input) -> Iterator[Record]:
    """Yield a record for each sample of a WebDataset shard: neighbouring files with one name before the first dot.

    Only text and JSON are decoded: nothing is unpickled.
    """

    def key_of(entry: tuple[str, Any]) -> str:
        folder, name = posixpath.split(entry[0])
        return posixpath.join(folder, name.partition(".")[0])

    for key, entries in groupby(file.tar_files(), key_of):
        fields: dict[str, Any] = {}
        for name, content in entries:
            field = name[len(key) + 1 :]
            value = content.read(4 * MAX_LINE_CHARACTERS + 4)
            fields |= json_object(value, f"{file}/{name}") if field == "json" else {field: value}
        yield f"sample {key}", fields
