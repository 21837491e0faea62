from pathlib import Path

import click

from manyheads.cli.options import PATH, import_option, overrides_argument, say


@click.command()
@click.argument("model", type=PATH)
@click.argument("name", metavar="CONFIG")
@overrides_argument
@click.option("--output", type=PATH, required=True, help="The model folder to make.")
@import_option
def trim(model: Path, name: str, overrides: tuple[str, ...], output: Path) -> None:
    """Cut an imported model's vocabulary down to what the config's training corpora need."""
    from manyheads.checkpoint.fine_tuning import config_for_model
    from manyheads.surgery.vocabulary import trim

    say(trim(model, config_for_model(model, name, overrides).resolved_data, output))
