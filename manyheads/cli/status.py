"""The `manyheads status` command."""

import json
from pathlib import Path

import click

from manyheads.cli.options import PATH, say


@click.command()
@click.argument("run_dir", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print each run's status as one line of JSON.")
def status(run_dir: Path, as_json: bool) -> None:
    """Show a run's jobs, progress, restarts and last error."""
    from manyheads.launcher.slurm.status import describe, statuses

    runs = statuses(run_dir)
    if as_json:
        say("\n".join(map(json.dumps, runs)))
    else:
        say("\n\n".join(map(describe, runs)))
