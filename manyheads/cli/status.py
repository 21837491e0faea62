import json
from pathlib import Path

import click

from manyheads.cli.options import (
    PATH,
    say,
)


@click.command()
@click.argument("run_dir", type=PATH)
@click.option("--json", "as_json", is_flag=True)
def status(run_dir: Path, as_json: bool) -> None:
    """Show a run's jobs, progress, restarts and last error."""
    from manyheads.launcher.slurm.status import describe, statuses

    found = statuses(run_dir)
    say("\n".join(map(json.dumps, found)) if as_json else "\n\n".join(map(describe, found)))
