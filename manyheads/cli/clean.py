"""The `manyheads clean` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, say


@click.command()
@click.argument("run_dirs", nargs=-1, required=True, type=PATH, metavar="RUN_DIR...")
@click.option("--free", is_flag=True, help="Remove what can be made again. Without this, nothing is removed.")
def clean(run_dirs: tuple[Path, ...], free: bool) -> None:
    """Show what a run's disk holds, and free what can be made again."""
    from manyheads.workflow.disk import clean_run

    say("\n\n".join(clean_run(run_dir, free) for run_dir in run_dirs))
