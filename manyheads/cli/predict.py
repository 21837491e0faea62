"""The `manyheads predict` command."""

from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import PATH, beam_option, decoding_options, options, pop_reading, reading_options
from manyheads.ranks.job import LocalJob


@click.command()
@click.option(
    "--input",
    type=PATH,
    help="Read this file, which holds a text on each line, a table, CoNLL or trees.  [default: standard input]",
)
@reading_options
@click.option("--scores", is_flag=True, help="Add each answer's log-probability, after a tab.")
@options(beam_option, decoding_options)
@click.pass_obj
def predict(job: LocalJob, input: Path | None, scores: bool, **flags: Any) -> None:
    """Write each input's label, tags, tree or answer, or fill each <mask> in it."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    reading = pop_reading(flags)
    Streaming.of("predict", **flags).predict(input, reading, scores, job)
