"""The `manyheads rescore` command."""

from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import PATH, decoding_options, direction_options, options
from manyheads.errors import UserError
from manyheads.ranks.job import LocalJob


@click.command()
@click.option("--source", type=PATH, help="Read the sources from this file, with one sentence on each line.")
@click.option("--target", type=PATH, help="Read the translations of --source from this file.")
@click.option(
    "--pairs", type=PATH, help="Read both sides from this one file, such as a TSV, in place of --source and --target."
)
@click.option(
    "--columns",
    nargs=2,
    metavar="SOURCE TARGET",
    help="Read the source and the target from these columns. Give their names, or their numbers from 1.",
)
@options(direction_options, decoding_options)
@click.pass_obj
def rescore(
    job: LocalJob,
    source: Path | None,
    target: Path | None,
    pairs: Path | None,
    columns: tuple[str, str] | None,
    **flags: Any,
) -> None:
    """Write each given pair's score, log-probability and tokens, for reranking and filtering."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    has_two_files = source and target and not pairs
    has_one_file = pairs and not (source or target)
    if not (has_two_files or has_one_file):
        raise UserError("give --source and --target, or else --pairs")
    files = {"path": pairs} if pairs else {"source": source, "target": target}
    Streaming.of("translate", **flags).rescore(files | {"columns": columns}, job)
