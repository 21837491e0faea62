"""The `manyheads rescore` command."""

from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import decoding_options, direction_options, options, pair_options, pop_pairs
from manyheads.ranks.job import LocalJob


@click.command()
@options(pair_options, direction_options, decoding_options)
@click.pass_obj
def rescore(job: LocalJob, **flags: Any) -> None:
    """Write each given pair's score, log-probability and tokens, for reranking and filtering."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    entry = pop_pairs(flags)
    Streaming.of("translate", **flags).rescore(entry, job)
