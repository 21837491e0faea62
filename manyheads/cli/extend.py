"""The `manyheads extend` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, import_option, say


@click.command()
@click.argument("model", type=PATH)
@click.option("--output", type=PATH, required=True, help="Make this folder for the new model.")
@click.option("--token", "tokens", multiple=True, help="Add this text as one token. It may be repeated.")
@click.option("--tokens", "file", type=PATH, help="Add each line of this file as one token.")
@click.option("--language", metavar="CODE", help="Add the language with this code, such as gsw_Latn, or with this tag.")
@click.option(
    "--like",
    metavar="LANG",
    help="Start the new language as a copy of this one of the model's languages.  [default: their mean]",
)
@import_option
def extend(
    model: Path, output: Path, tokens: tuple[str, ...], file: Path | None, language: str | None, like: str | None
) -> None:
    """Add tokens or a language to an imported model."""
    from manyheads.data.corpora.text import read_lines
    from manyheads.surgery.vocabulary import extend

    new_tokens = list(tokens)
    if file:
        new_tokens += read_lines(file)
    say(extend(model, output, new_tokens, language, like))
