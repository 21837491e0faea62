"""The `manyheads verify` command."""

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import config_arguments, say
from manyheads.config.limits import MOST_COUNT
from manyheads.ranks.job import LocalJob


@click.command()
@config_arguments
@click.option(
    "--steps",
    type=click.IntRange(1, MOST_COUNT),
    default=10,
    show_default=True,
    help="Compare this many steps of training.",
)
def verify(job: LocalJob, name: str, overrides: tuple[str, ...], steps: int) -> None:
    """Compare a few steps on a layout with one process."""
    with importing_quickly():
        from manyheads.checkpoint.run_config import load_run_config
        from manyheads.fitting.fitter import Fitter
        from manyheads.workflow.verify import verify

    for line in verify(load_run_config(name, overrides, fitter=Fitter.for_job(job)), steps, job):
        say(line)
