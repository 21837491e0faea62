"""The `manyheads import` command."""

from pathlib import Path

import click

from manyheads.cli.options import PATH, import_option, say


@click.command("import")
@click.argument("name", metavar="NAME_OR_DIR")
@click.option("--output", type=PATH, required=True, help="Make this folder for the model.")
@click.option(
    "--prefix", help='Keep this as the model\'s own prefix for each source, such as "translate English to German:".'
)
@click.option(
    "--family", metavar="MODULE:NAME", help="Import it as this model family of yours.  [default: the one that fits]"
)
@click.option(
    "--task",
    metavar="NAME",
    help="Import the model for this task, such as pair_classification or translation.  [default: by the model's head]",
)
@click.option(
    "--base",
    metavar="NAME_OR_DIR",
    help="Merge an adapter of PEFT into this base model.  [default: the model that it names]",
)
@import_option
def import_(
    name: str, output: Path, prefix: str | None, family: str | None, task: str | None, base: str | None
) -> None:
    """Make a model folder from a model of transformers, on the hub or in a folder.

    It may be Marian, M2M100, NLLB, BART, mBART, T5, mT5, BERT, DistilBERT, RoBERTa, GPT-2, Llama, Mistral, Qwen,
    Gemma or T5Gemma, or any export of ours. A LoRA adapter of PEFT is merged into its base.
    """
    from manyheads.interop.from_transformers import import_model

    say(import_model(name, output, prefix, family, task, base))
