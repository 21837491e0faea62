from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import PATH, decoding_options, direction_options, options
from manyheads.errors import UserError
from manyheads.ranks.job import LocalJob


@click.command()
@click.option("--source", type=PATH, help="One sentence a line.")
@click.option("--target", type=PATH, help="Their translations.")
@click.option("--pairs", type=PATH, help="Or both in one file, such as a TSV.")
@click.option("--columns", nargs=2, metavar="SOURCE TARGET", help="Names, or numbers from 1.")
@options(direction_options, decoding_options)
@click.pass_obj
def rescore(
    job: LocalJob, source: Path | None, target: Path | None, pairs: Path | None, columns: Any, **flags: Any
) -> None:
    """Write each given pair's score, log-probability and tokens, for reranking and filtering."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    if bool(source) != bool(target) or bool(source) == bool(pairs):
        raise UserError("give --source and --target, or else --pairs")
    files = {"path": pairs} if pairs else {"source": source, "target": target}
    Streaming.of("translate", **flags).rescore(files | {"columns": columns}, job)
