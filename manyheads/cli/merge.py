"""The `manyheads merge` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, FiniteRange, import_option, say


@click.command()
@click.argument("models", type=PATH, nargs=-1, required=True, metavar="MODEL MODEL...")
@click.option("--output", type=PATH, required=True, help="Make this folder for the merged model.")
@click.option(
    "--weight",
    "weights",
    type=FiniteRange(-1e6, 1e6),
    multiple=True,
    metavar="W",
    help="Give each model's weight in turn. They are scaled to add up to 1.  [default: the same for all]",
)
@import_option
def merge(models: tuple[Path, ...], output: Path, weights: tuple[float, ...]) -> None:
    """Make one model of several that were tuned from the same one, as a weighted mean of their weights."""
    from manyheads.surgery.merging import merge

    say(merge(models, weights, output))
