"""The `manyheads align` command."""

from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import decoding_options, direction_options, options, pair_options, pop_pairs
from manyheads.ranks.job import LocalJob


@click.command()
@options(pair_options, direction_options, decoding_options)
@click.pass_obj
def align(job: LocalJob, **flags: Any) -> None:
    """Write each given pair's word alignment, as links such as 0-0 1-2."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    entry = pop_pairs(flags)
    Streaming.of("translate", **flags).align(entry, job)
