from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import PATH, beam_option, decoding_options, options
from manyheads.launcher.job import LocalJob


@click.command()
@click.option("--input", type=PATH, help="A text a line, a table, CoNLL or trees.  [default: standard input]")
@click.option("--column", metavar="NAME|N", help="That holds the text.  [default: found by its name]")
@click.option("--format", help="As a corpus's, such as text or conll.  [default: by the file]")
@click.option("--encoding", help="Of the file.  [default: UTF-8, or as a byte-order mark says]")
@click.option("--scores", is_flag=True, help="Add each answer's log-probability, after a tab.")
@options(beam_option, decoding_options)
@click.pass_obj
def predict(job: LocalJob, input: Path | None, column: str | None, scores: bool, **flags: Any) -> None:
    """Write each input's label, tags or tree, or fill each <mask> in it."""
    from manyheads.launcher.streaming import Streaming

    reading = {key: flags.pop(key) for key in ("format", "encoding")} | {"columns": column and [column]}
    Streaming.of("predict", **flags).predict(input, reading, scores, job)
