from pathlib import Path

import click

from manyheads.cli.options import COUNT, PATH, import_option, overrides_argument, say


@click.command()
@click.argument("model", type=PATH)
@click.argument("name", metavar="CONFIG")
@overrides_argument
@click.option("--output", type=PATH, required=True, help="The model folder to make.")
@click.option("--heads", type=COUNT, help="To keep in each attention.")
@click.option("--d-ff", type=COUNT, help="The units to keep in each feed-forward.")
@click.option("--encoder-layers", type=COUNT, help="To keep.")
@click.option("--decoder-layers", type=COUNT, help="To keep.")
@click.option(
    "--examples", type=COUNT, default=1000, show_default=True, help="Of data.train, to measure importance on."
)
@import_option
def prune(model: Path, name: str, overrides: tuple[str, ...], output: Path, examples: int, **sizes: int | None) -> None:
    """Keep only the heads, feed-forward units and layers that matter most on the config's training corpora."""
    from manyheads.checkpoint.fine_tuning import config_for_model
    from manyheads.surgery.pruning import prune

    given = {key: size for key, size in sizes.items() if size}
    say(prune(model, config_for_model(model, name, overrides).resolved_data, given, examples, output))
