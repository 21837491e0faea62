from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import COUNT, PATH, beam_option, decoding_options, options, prefix_option, sampling_options
from manyheads.launcher.job import LocalJob


@click.command()
@click.option("--input", type=PATH, help="One sentence a line, plain or compressed.  [default: standard input]")
@click.option("--n-best", type=COUNT, metavar="N", help="Write N lines for each: line number, score, text.")
@options(beam_option, sampling_options, prefix_option, decoding_options)
@click.pass_obj
def translate(job: LocalJob, input: Path | None, n_best: int | None, **flags: Any) -> None:
    """Translate lines with a model folder, a checkpoint or a run folder; or with several, as an ensemble."""
    from manyheads.launcher.streaming import Streaming

    Streaming.of("translate", **flags).translate(input, n_best, job)
