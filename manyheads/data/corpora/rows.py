"""Any supported file as rows of text, one value for each side that is asked for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from os.path import commonprefix

from manyheads.config.corpora import Format, Reading
from manyheads.data.corpora import localisation, markup, records
from manyheads.data.corpora.columns import TARGET, Side
from manyheads.data.corpora.conll import read_conll
from manyheads.data.corpora.foreign import plain_lines, refuse_by_name
from manyheads.data.corpora.inputs import Input, Place, Placed, Row
from manyheads.data.corpora.po import po_rows
from manyheads.data.corpora.squad import squad_questions
from manyheads.data.corpora.subtitles import check_cues_agree, subtitle_rows
from manyheads.data.corpora.tables import read_table
from manyheads.data.corpora.text import read_lines
from manyheads.data.corpora.trees import read_trees
from manyheads.errors import UserError

BY_SUFFIX: dict[str, Format] = {
    ".tsv": "tsv",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",  # or JSON Lines, by its first character
    ".parquet": "parquet",
    **dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "conll"),
    **dict.fromkeys([".trees", ".mrg", ".ptb"], "trees"),
    ".tmx": "tmx",
    **dict.fromkeys([".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"], "xliff"),
    ".po": "po",
    ".pot": "po",
    ".srt": "srt",
    ".vtt": "vtt",
    ".sgm": "sgml",
    ".sgml": "sgml",
    ".xml": "sgml",  # or what its first tag says
}
_BY_ROOT: dict[bytes, Format] = {b"<tmx": "tmx", b"<xliff": "xliff", b"<dataset": "wmt-xml"}
_FEW_MEMBERS = 20  # a tar with more is a WebDataset shard


def read_rows(file: Input, sides: Sequence[Side], reading: Reading, keep_all: bool = False) -> Iterator[Row]:
    """Yield a file's rows as `placed_rows` does, without their places."""
    return (row for _, row in placed_rows(file, sides, reading, keep_all))


def placed_rows(file: Input, sides: Sequence[Side], reading: Reading, keep_all: bool = False) -> Iterator[Placed]:
    """Yield each row of a file in any supported format, with its place. A row has a text for each side.

    With `keep_all`, a row's number matters: none is left out as blank, as a title or for lack of a side.
    """
    if not file.path.is_file() and (reading.format or format_by_name(file, sides)) != "text":
        raise UserError(f"{file} is a pipe, and only plain text can be read from one: save it as a file")
    if file.is_archive and reading.format != "webdataset":
        members = corpus_in(file, sides)
        if len(members) == 1:
            return placed_rows(members[0], sides, reading, keep_all)
        if members:
            return read_side_by_side([[member] for member in members], sides, reading)
    encoding = reading.encoding
    kind = format_of(file, sides, reading)
    match kind:
        case "tsv" | "csv":
            return read_table(file, sides, reading, kind == "csv", keep_all)
        case "jsonl":
            return records.select(file, records.json_lines(file, encoding), sides)
        case "json":
            return records.select(file, records.json_array(file, encoding, sides), sides)
        case "squad":
            return records.select(file, squad_questions(file, encoding), sides)
        case "parquet":
            return records.parquet_rows(file, sides)
        case "webdataset":
            rows = records.select(file, records.webdataset_samples(file), sides)
            return rows if reading.format else _of_one_line(file, rows)
        case "conll":
            return read_conll(file, sides, encoding)
        case "trees":
            return ((place, row[: len(sides)]) for place, row in read_trees(file, encoding))
        case "tmx":
            return records.select(file, localisation.tmx_units(file, encoding), sides, may_lack=not keep_all)
        case "xliff":
            return records.select(file, localisation.xliff_units(file, encoding, sides), sides, may_lack=not keep_all)
        case "po":
            return po_rows(file, sides, encoding)
        case "wmt-xml":
            return markup.wmt_rows(file, sides, encoding, may_lack=not keep_all)
    if len(sides) > 1:
        raise UserError(f"{file} holds one language: give the corpus as `source` and `target`, and not as `path`")
    if kind in ("srt", "vtt"):
        return subtitle_rows(file, encoding, kind == "vtt")
    if kind == "sgml":
        return markup.sgml_segments(file, encoding)
    if kind == "iwslt-tags":
        return markup.untagged_rows(file, read_lines(file, encoding))
    lines = read_lines(file, encoding)
    lines = lines if reading.format else plain_lines(file, lines)
    return ((Place(file, f"line {number}"), (line,)) for number, line in enumerate(lines, 1))


def read_side_by_side(files: Sequence[Sequence[Input]], sides: Sequence[Side], reading: Reading) -> Iterator[Placed]:
    """Yield rows made of row n of each side's files together. One side may end in more blank lines than another."""
    for group in matched_up(files, sides):
        check_segments_pair(group, reading)
        columns = [
            chain.from_iterable(read_rows(file, [side], reading, keep_all=True))
            for file, side in zip(group, sides, strict=True)
        ]
        rows = zip_longest(*columns)
        for whole_rows, row in enumerate(rows):
            if None in row:
                _check_the_rest(group, whole_rows, chain([row], rows))
                break
            yield Place(group[-1], f"line {whole_rows + 1}"), row


def matched_up(files: Sequence[Sequence[Input]], sides: Sequence[Side]) -> list[tuple[Input, ...]]:
    """Return groups of one file for each side, which belong together, or refuse files that do not pair up.

    They are matched by the part of their names that the wildcards stand for, without any language in it.
    """
    languages = "|".join(re.escape(side.lang) for side in sides if side.lang)
    by_name = []
    for matches in files:
        names = [re.sub(rf"(?<![a-z])({languages})(?![a-z])", "", str(file)) for file in matches]
        head = len(commonprefix(names))  # noqa: RUF071
        tail = len(commonprefix([name[::-1] for name in names]))  # noqa: RUF071
        varying_parts = [name[head : max(len(name) - tail, head)] for name in names]
        by_name.append(sorted(zip(varying_parts, matches, strict=True)))
    for entries in zip_longest(*by_name):
        if None in entries or len({name for name, _ in entries}) > 1:
            pairing = " and ".join(str(entry[1]) if entry else "nothing" for entry in entries)
            raise UserError(f"the patterns must match files of like names, and would pair {pairing}")
    in_order = [[file for _, file in entries] for entries in by_name]
    return list(zip(*in_order, strict=True))


def _of_one_line(archive: Input, rows: Iterable[Placed]) -> Iterator[Placed]:
    """Yield the rows of an archive, but refuse it at a row whose every text has several lines, as whole files do."""
    for place, row in rows:
        if all("\n" in text.strip() for text in row):
            raise UserError(
                f"{archive} holds whole files, and not a sentence in each: name its members, as in {archive}/NAME. "
                "If it is a WebDataset shard of paragraphs, set `format: webdataset`"
            )
        yield place, row


def _check_the_rest(files: Sequence[Input], whole_rows: int, rest: Iterable[Row]) -> None:
    """Refuse files of unequal length, unless the `rest`, which follows the rows that all of them have, is blank."""
    counts = [whole_rows] * len(files)
    has_text = False
    for row in rest:
        counts = [count if line is None else count + 1 for count, line in zip(counts, row, strict=True)]
        has_text |= any(line and line.strip() for line in row)
    if has_text:
        sizes = " but ".join(f"{file} has {count} lines" for file, count in zip(files, counts, strict=True))
        raise UserError(f"{sizes}: these files must pair line by line")


def check_segments_pair(files: Sequence[Input], reading: Reading) -> None:
    """Refuse the SGML files among these unless they have the same segments, and subtitles unless their cues agree."""
    kinds = [(file, format_of(file, [Side(TARGET)], reading)) for file in files if file.path.is_file()]
    subtitles = [(file, kind == "vtt") for file, kind in kinds if kind in ("srt", "vtt")]
    check_cues_agree(subtitles, reading.encoding)
    files = [file for file, kind in kinds if kind == "sgml"]
    for segments in zip(*(markup.sgml_segments(file, reading.encoding) for file in files), strict=False):
        if len({place.where for place, _ in segments}) > 1:
            places = " but ".join(f"{file} has {place.where}" for file, (place, _) in zip(files, segments, strict=True))
            raise UserError(f"at the same point, {places}: these files must hold the same documents in the same order")


def format_of(file: Input, sides: Sequence[Side], reading: Reading) -> Format:
    """Return a file's format: the one that is set, or else the one that its name and its first bytes show."""
    if reading.format:
        return reading.format
    refuse_by_name(file)
    find_format = sides[0].role.find_format
    by_content = find_format(file, sides, reading) if find_format else None
    if by_content:
        return by_content
    if file.name.suffix not in (".xml", ".json"):
        return format_by_name(file, sides)
    head = first_bytes(file)
    if file.name.suffix == ".json":
        return "json" if re.match(rb"[\s\x80-\xff]*\[", head) else "jsonl"  # after any byte-order mark
    return next((kind for tag, kind in _BY_ROOT.items() if tag in head), "sgml")


def first_bytes(file: Input) -> bytes:
    """Return the start of a file without its zero bytes, so that ASCII can be found there in any encoding."""
    with file.open() as stream:
        return stream.read(1 << 16).replace(b"\0", b"")


def format_by_name(file: Input, sides: Sequence[Side]) -> Format:
    """Return the format that a file's name suggests. With no known suffix, it is TSV if columns are wanted."""
    if file.is_archive:
        return "webdataset"
    if file.name.suffix in BY_SUFFIX:
        return BY_SUFFIX[file.name.suffix]
    if len(sides) > 1 or sides[0].column:
        return "tsv"
    return "iwslt-tags" if file.name.name.startswith("train.tags.") else "text"


def corpus_in(archive: Input, sides: Sequence[Side]) -> list[Input]:
    """Return an archive's only corpus file, or a file for each language as OPUS packs them.

    The list is empty for a WebDataset shard. Refuse an archive in which the corpus cannot be told.
    """
    if archive.member and archive.name.suffix == ".zip":
        raise UserError(f"{archive} is an archive within an archive: unpack the outer one first")
    if archive.member:
        return []
    names = list(islice(archive.members(), _FEW_MEMBERS + 1))
    members = [Input(archive.path, name) for name in names]
    members = [member for member in members if not re.match("readme|licen[cs]e|_about", member.name.name)]
    by_side = [side._replace(column=None).candidates([member.name.name for member in members]) for side in sides]
    if len(members) == 1:
        return members
    if len(names) <= _FEW_MEMBERS and all(len(places) == 1 for places in by_side):
        return [members[place] for (place,) in by_side]
    if archive.name.suffix == ".zip" or any(member.name.suffix in (".tsv", ".csv") for member in members):
        raise UserError(f"{archive} holds {', '.join(names) or 'nothing'}: name a member, as in {archive}/NAME")
    return []
