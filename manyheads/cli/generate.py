"""The `manyheads generate` command."""

from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import (
    COUNT,
    PATH,
    beam_option,
    decoding_options,
    options,
    pop_reading,
    reading_options,
    sampling_options,
)
from manyheads.errors import UserError
from manyheads.ranks.job import LocalJob


@click.command()
@click.option("--prompt", help="Print this text and its continuation.")
@click.option(
    "--input",
    type=PATH,
    help="Read a prompt from each line of this file, with \\n for a line break.  [default: standard input]",
)
@reading_options
@click.option(
    "--max-tokens",
    "max_extra_tokens",
    type=COUNT,
    help="Add at most this many tokens to each prompt.  [default: the model's]",
)
@options(beam_option, sampling_options, decoding_options)
@click.pass_obj
def generate(job: LocalJob, prompt: str | None, input: Path | None, **flags: Any) -> None:
    """Continue prompts with a language model."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    if prompt is not None and (input or not prompt):
        raise UserError("give a --prompt that is not empty, or else --input")
    reading = pop_reading(flags)
    Streaming.of("generate", **flags).generate(prompt, input, reading, job)
