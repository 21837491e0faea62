"""The `manyheads cancel` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, say


@click.command()
@click.argument("run_dir", type=PATH)
def cancel(run_dir: Path) -> None:
    """End a run's SLURM jobs. Training saves first."""
    from manyheads.launcher.slurm.chain import cancel

    say(cancel(run_dir))
