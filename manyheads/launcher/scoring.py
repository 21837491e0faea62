"""The files of the `score` and `compare` commands."""

from collections.abc import Sequence
from pathlib import Path

from manyheads.config.corpora import Reading
from manyheads.config.reading import validate
from manyheads.data.corpora.columns import Side
from manyheads.data.corpora.inputs import find_inputs
from manyheads.data.corpora.references import check_references
from manyheads.data.corpora.rows import check_segments_pair, read_rows
from manyheads.data.corpora.tokenised import SCORE_ADVICE, warn_if_tokenised
from manyheads.errors import UserError


def read_for_scoring(
    hyps: Sequence[Path],
    refs: Sequence[Path],
    lang: str,
    hyp_column: str | None,
    ref_columns: Sequence[str],
    encoding: str | None,
) -> tuple[list[list[str]], list[list[str]]]:
    """The lines of each system and of each reference, all of one length."""
    reading = validate(Reading, {"encoding": encoding}, "--encoding")
    columns: Sequence[str | None] = [*ref_columns] or [None]
    wanted = [(path, hyp_column) for path in hyps] + [(path, column) for path in refs for column in columns]
    texts = []
    for path, column in wanted:
        if not (files := find_inputs(path)):
            raise UserError(f"there is no file {path}")
        texts.append([text for file in files for (text,) in read_rows(file, [Side("target", lang, column)], reading)])
    if len(set(map(len, texts))) > 1:
        sizes = " but ".join(f"{path} has {len(text)} lines" for (path, _), text in zip(wanted, texts, strict=True))
        raise UserError(f"{sizes}: these files must pair line by line")
    for together in zip(*map(find_inputs, [*hyps, *refs]), strict=False):
        check_segments_pair(together, reading)
    names = [f"{path}, column {column}," if column else str(path) for path, column in wanted]
    for name, lines in zip(names[: len(hyps)], texts, strict=False):
        warn_if_tokenised(lines, name, SCORE_ADVICE)
    check_references(dict(zip(names[len(hyps) :], texts[len(hyps) :], strict=True)))
    return texts[: len(hyps)], texts[len(hyps) :]
