"""The `manyheads run` command."""

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import change_option, config_arguments, say
from manyheads.ranks.job import LocalJob


@click.command()
@change_option
@config_arguments
def run(job: LocalJob, name: str, overrides: tuple[str, ...], change: bool) -> None:
    """Prepare, train, average and evaluate, skipping what is done."""
    with importing_quickly():
        from manyheads.checkpoint.run_config import load_run_config
        from manyheads.fitting.fitter import Fitter
        from manyheads.workflow import whole_run

    say(whole_run.run(load_run_config(name, overrides, change, Fitter.for_job(job)), job).summary)
