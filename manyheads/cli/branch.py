"""The `manyheads branch` command."""

from pathlib import Path
from shlex import quote

import click

from manyheads.cli.options import PATH, say


@click.command()
@click.argument("checkpoint", type=PATH)
@click.option("--output", type=PATH, required=True, help="Make the new run in this folder.")
def branch(checkpoint: Path, output: Path) -> None:
    """Start a new run at a checkpoint of another, with its optimizer's state and its place in the data."""
    from manyheads.checkpoint.branch import branch

    step = branch(checkpoint, output)
    config = quote(str(output / "config.yaml"))
    say(f"{output} is at step {step:,}. To go on: manyheads run {config} [KEY=VALUE]... --change")
