"""The `manyheads export` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, import_option, say


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "--format",
    "target",
    type=click.Choice(["huggingface", "peft", "ctranslate2"]),
    required=True,
    help="Write the model for this library: huggingface is for transformers, and peft takes only the adapters.",
)
@click.option("--output", type=PATH, required=True, help="Make this folder for the exported model.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    default="fp32",
    help="Store the weights in this number format. It is only for CTranslate2.",
)
@click.option(
    "--family", metavar="MODULE:NAME", help="Export as this model family of yours.  [default: the one that fits]"
)
@import_option
def export(model: Path, target: str, output: Path, precision: str, family: str | None) -> None:
    """Write a model for transformers or CTranslate2, or its adapters for PEFT, and check it there."""
    from manyheads.interop.export import export

    say(export(model, target, output, precision, family))
