"""Arguments and options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from manyheads.config import limits
from manyheads.errors import UserError
from manyheads.wording import safe_to_show


class FiniteRange(click.FloatRange):
    """A range of numbers that refuses `nan` and `inf`, which click's own takes."""

    def convert(self, value: float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
RANKS = click.IntRange(1, limits.MOST_RANKS)
RANKS_OF_A_NODE = click.IntRange(1, limits.MOST_RANKS_A_NODE)
AMOUNT = FiniteRange(min=0, min_open=True)
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def options(*decorators: Callable) -> Callable:
    """Return one decorator that applies these click decorators, as if they were stacked in this order."""

    def decorate(command: Callable) -> Callable:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


config_arguments = options(click.argument("name", metavar="CONFIG"), overrides_argument, click.pass_obj)
change_option = click.option(
    "--change", is_flag=True, help="Take a new rate, batch size, dropout or corpus from the last checkpoint on."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp16", "int8"]),
    default="auto",
    help="Do the arithmetic in this number format. On a CPU, int8 is the fastest.  [default: auto]",
)
layout_options = options(
    click.option("--tensor", type=RANKS_OF_A_NODE, default=1, help="Split each layer over this many ranks."),
    click.option("--pipeline", type=RANKS_OF_A_NODE, default=1, help="Split the layers into this many stages."),
    click.option("--data", type=RANKS, help="Share the sentences among this many copies of the model."),
    precision_option,
)


def _import(_context: click.Context, _option: click.Parameter, modules: tuple[str, ...]) -> None:
    """Import the user's modules that `--import` names, as click parses that option."""
    from manyheads.config.seams import import_module

    for module in modules:
        import_module(module)


import_option = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=_import,
    help="Import a module of yours that the model needs. It may be repeated.",
)
decoding_options = options(
    click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL..."),
    click.option(
        "--output",
        type=PATH,
        help="Write to this file. It is compressed if its name ends in .gz, .bz2, .xz or .zst.  [default: standard"
        " output]",
    ),
    click.option(
        "--length-penalty", type=float, help="Use this exponent in the length penalty.  [default: the model's]"
    ),
    click.option(
        "--length-penalty-form",
        type=click.Choice(["paper", "power"]),
        help="Choose what the exponent applies to, for n tokens: paper is (5 + n) / 6, and power is n, as in "
        "transformers.  [default: the model's]",
    ),
    click.option(
        "--batch-size",
        type=COUNT,
        help="Decode this many sentences at once in each copy of the model.  [default: the model's]",
    ),
    layout_options,
    import_option,
)


direction_options = options(
    click.option(
        "--from",
        "source_lang",
        metavar="LANG",
        help="Name the source language for a model of many languages, such as en or eng_Latn.",
    ),
    click.option(
        "--to",
        "target_lang",
        metavar="LANG",
        help="Name the target language for a model of many languages. It also chooses among a model's tags.",
    ),
    click.option("--prefix", help="Put this text, or tag, before each source.  [default: the model's]"),
)
glossary_options = options(
    click.option(
        "--glossary", type=PATH, help="Read terms and the translation that each must have from this table or TBX file."
    ),
    click.option(
        "--glossary-columns",
        nargs=2,
        metavar="TERM TRANSLATION",
        help="Read the glossary from these columns. Give their names, or their numbers from 1.",
    ),
)
beam_option = click.option(
    "--beam",
    type=click.IntRange(1, limits.MOST_BEAM),
    help="Search with a beam of this width. A beam of 1 is greedy.  [default: the model's]",
)
reading_options = options(
    click.option(
        "--column",
        metavar="NAME|N",
        multiple=True,
        help="Read the text from the column with this name or number. Give it twice for a task with two inputs.  "
        "[default: by its name]",
    ),
    click.option(
        "--format",
        help="Read the input in this format, such as text or jsonl, or for translate also markdown or html.  "
        "[default: by the file's name]",
    ),
    click.option(
        "--encoding",
        help="Read the input file in this character encoding.  [default: UTF-8, or as a byte-order mark says]",
    ),
)
pair_options = options(
    click.option("--source", type=PATH, help="Read the sources from this file, with one sentence on each line."),
    click.option("--target", type=PATH, help="Read the translations of --source from this file."),
    click.option(
        "--pairs",
        type=PATH,
        help="Read both sides from this one file, such as a TSV, in place of --source and --target.",
    ),
    click.option(
        "--columns",
        nargs=2,
        metavar="SOURCE TARGET",
        help="Read the source and the target from these columns. Give their names, or their numbers from 1.",
    ),
)
sampling_options = options(
    click.option("--temperature", type=AMOUNT, help="Sample at this temperature, and do not search."),
    click.option("--top-k", type=COUNT, metavar="K", help="Sample from the K likeliest tokens."),
    click.option("--top-p", type=float, metavar="P", help="Sample from the fewest tokens that hold this probability."),
    click.option("--seed", type=click.IntRange(min=0), help="Seed the sampling with this number.  [default: 1]"),
)
scoring_options = options(
    click.option(
        "--ref",
        "refs",
        type=PATH,
        multiple=True,
        help="Read reference translations from this file. It may be repeated.",
    ),
    click.option("--lang", help="Name the target language, which picks the BLEU tokeniser."),
    click.option(
        "--hyp-column",
        metavar="NAME|N",
        help="Read the translations from this column, if they are in a table.  [default: the target]",
    ),
    click.option(
        "--ref-column",
        "ref_columns",
        metavar="NAME|N",
        multiple=True,
        help="Read the references from this column, if they are in a table. It may be repeated.",
    ),
    click.option(
        "--encoding",
        help="Read all the files in this character encoding.  [default: UTF-8, or as a byte-order mark says]",
    ),
    click.option(
        "--tokenize", metavar="NAME", help="Use this tokeniser for BLEU, such as intl or char.  [default: by --lang]"
    ),
    click.option("--ter", is_flag=True, help="Add the translation edit rate."),
    click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="NAME",
        help="Add this metric, such as comet or a MODULE:NAME of yours. It may be repeated.",
    ),
    click.option(
        "--source",
        type=PATH,
        help="Read what was translated from this file, with one sentence on each line. COMET needs it.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
)


def pop_reading(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `reading_options` from a command's flags, and return them as a corpus's settings."""
    columns = list(flags.pop("column"))
    return {"format": flags.pop("format"), "encoding": flags.pop("encoding"), "columns": columns or None}


def pop_pairs(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `pair_options` from a command's flags, and return them as a corpus's entry."""
    source, target, pairs, columns = (flags.pop(key) for key in ("source", "target", "pairs", "columns"))
    has_two_files = source and target and not pairs
    has_one_file = pairs and not (source or target)
    if not (has_two_files or has_one_file):
        raise UserError("give --source and --target, or else --pairs")
    files = {"path": pairs} if pairs else {"source": source, "target": target}
    return files | {"columns": columns}


def say(text: str) -> None:
    """Print a command's result once, however many ranks run it."""
    if click.get_current_context().obj.rank == 0:
        click.echo(safe_to_show(text))
