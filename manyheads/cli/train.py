import click

from manyheads.cli.options import config_arguments
from manyheads.launcher.job import LocalJob


@click.command()
@config_arguments
def train(job: LocalJob, name: str, overrides: tuple[str, ...]) -> None:
    """Train or resume, on ranks started here or by torchrun."""
    from manyheads.checkpoint.run_config import load_run_config
    from manyheads.launcher import stages

    stages.train(load_run_config(name, overrides), job)
