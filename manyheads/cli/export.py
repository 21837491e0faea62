from pathlib import Path

import click

from manyheads.cli.options import PATH, import_option, say


@click.command()
@click.argument("model", type=PATH)
@click.option("--format", "target", type=click.Choice(["huggingface", "peft", "ctranslate2"]), required=True)
@click.option("--output", type=PATH, required=True, help="The folder to make.")
@click.option("--precision", type=click.Choice(["fp32", "fp16", "int8"]), default="fp32", help="For CTranslate2.")
@click.option("--family", metavar="MODULE:NAME", help="A model family of yours.  [default: the one that fits]")
@import_option
def export(model: Path, target: str, output: Path, precision: str, family: str | None) -> None:
    """Write a model for transformers or CTranslate2, or its adapters for PEFT, and check it there."""
    from manyheads.interop.export import export

    say(export(model, target, output, precision, family))
