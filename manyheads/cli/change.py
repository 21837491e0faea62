"""The `manyheads change` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, overrides_argument, say


@click.command()
@click.argument("run_dir", type=PATH)
@overrides_argument
@click.option("--checkpoint", is_flag=True, help="Save a checkpoint now.")
@click.option("--validate", "validation", is_flag=True, help="Validate now.")
def change(run_dir: Path, overrides: tuple[str, ...], checkpoint: bool, validation: bool) -> None:
    """Change the settings of a run while it trains, or have it save or validate now."""
    from manyheads.workflow.live_change import request_change

    say(request_change(run_dir, overrides, checkpoint, validation))
