"""The `manyheads adapt` command."""

from pathlib import Path

import click

from manyheads.cli.options import COUNT, PATH, import_option, say


@click.command()
@click.argument("model", type=PATH)
@click.option("--output", type=PATH, required=True, help="Make this folder for the encoder-decoder.")
@click.option("--decoder-layers", type=COUNT, help="Give the decoder this many of its layers.  [default: all]")
@click.option("--encoder-layers", type=COUNT, help="Give the encoder this many of its layers.  [default: all]")
@import_option
def adapt(model: Path, output: Path, decoder_layers: int | None, encoder_layers: int | None) -> None:
    """Make an encoder-decoder of a language model, to be fine-tuned. With few decoder layers, it decodes faster."""
    from manyheads.surgery.adaptation import adapt

    say(adapt(model, encoder_layers, decoder_layers, output))
