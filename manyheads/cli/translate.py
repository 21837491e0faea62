from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import (
    COUNT,
    PATH,
    beam_option,
    decoding_options,
    direction_options,
    options,
    pop_reading,
    reading_options,
    sampling_options,
)
from manyheads.config.limits import MOST_SAMPLES
from manyheads.launcher.job import LocalJob


@click.command()
@click.option("--input", type=PATH, help="One sentence a line, or any corpus format.  [default: standard input]")
@reading_options
@click.option(
    "--n-best",
    type=click.IntRange(1, MOST_SAMPLES),
    metavar="N",
    help="Write N lines for each: line number, score, text.",
)
@click.option(
    "--max-extra-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    help="How much longer than its source a translation may be.  [default: the model's]",
)
@click.option("--min-tokens", type=click.IntRange(min=0), metavar="N", help="In a translation.  [default: the model's]")
@click.option("--max-tokens", type=COUNT, metavar="N", help="Likewise.  [default: the model's]")
@click.option(
    "--no-repeat-ngram",
    type=click.IntRange(min=0),
    metavar="N",
    help="Write no run of N tokens twice; 0 allows any.  [default: the model's]",
)
@options(beam_option, sampling_options, direction_options, decoding_options)
@click.pass_obj
def translate(job: LocalJob, input: Path | None, n_best: int | None, **flags: Any) -> None:
    """Translate lines with a model folder, a checkpoint or a run folder; or with several, as an ensemble."""
    from manyheads.launcher.streaming import Streaming

    reading = pop_reading(flags)
    Streaming.of("translate", **flags).translate(input, reading, n_best, job)
