"""The `manyheads train` command."""

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import change_option, config_arguments
from manyheads.ranks.job import LocalJob


@click.command()
@change_option
@config_arguments
def train(job: LocalJob, name: str, overrides: tuple[str, ...], change: bool) -> None:
    """Train or resume, on ranks started here or by torchrun."""
    with importing_quickly():
        from manyheads.checkpoint.run_config import load_run_config
        from manyheads.fitting.fitter import Fitter
        from manyheads.workflow import stages

    stages.train(load_run_config(name, overrides, change, Fitter.for_job(job)), job)
