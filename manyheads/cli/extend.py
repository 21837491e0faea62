from pathlib import Path

import click

from manyheads.cli.options import PATH, import_option, say


@click.command()
@click.argument("model", type=PATH)
@click.option("--output", type=PATH, required=True, help="The model folder to make.")
@click.option("--token", "tokens", multiple=True, help="Text to be read as one token; may be repeated.")
@click.option("--tokens", "file", type=PATH, help="Or a file with one on each line.")
@click.option("--language", metavar="CODE", help="A new language's code, such as gsw_Latn, or its tag.")
@click.option("--like", metavar="LANG", help="The model's language that the new one starts as.  [default: their mean]")
@import_option
def extend(
    model: Path, output: Path, tokens: tuple[str, ...], file: Path | None, language: str | None, like: str | None
) -> None:
    """Add tokens or a language to an imported model."""
    from manyheads.data.corpora.text import read_lines
    from manyheads.surgery.vocabulary import extend

    say(extend(model, output, [*tokens, *(read_lines(file) if file else ())], language, like))
