"""The `manyheads status` command."""

import json
from pathlib import Path

import click

from manyheads.cli.options import PATH, say


@click.command()
@click.argument("run_dirs", nargs=-1, required=True, type=PATH, metavar="RUN_DIR...")
@click.option("--json", "as_json", is_flag=True, help="Print each run's status as one line of JSON.")
def status(run_dirs: tuple[Path, ...], as_json: bool) -> None:
    """Show a run's jobs, progress, goodput and last error, or a row for each of several runs."""
    from manyheads.launcher.slurm.status import describe, describe_several, statuses

    runs = [each for run_dir in run_dirs for each in statuses(run_dir)]
    if as_json:
        say("\n".join(map(json.dumps, runs)))
    else:
        say(describe(runs[0]) if len(runs) == 1 else describe_several(runs))
