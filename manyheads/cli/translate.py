from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import (
    COUNT,
    PATH,
    RANKS,
    beam_option,
    decoding_options,
    direction_options,
    options,
    pop_reading,
    reading_options,
    sampling_options,
    say,
)
from manyheads.config.limits import MOST_SAMPLES
from manyheads.errors import UserError
from manyheads.ranks.job import LocalJob

_QUEUEING = ("--cluster", "--nodes")


class _KeepsItsWords(click.Command):
    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        context.meta["words"] = list(words)
        return super().parse_args(context, words)


@click.command(cls=_KeepsItsWords)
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
@click.option("--mbr", type=click.IntRange(2, MOST_SAMPLES), metavar="N", help="Take the most central of N samples.")
@click.option("--as-is", is_flag=True, help="Give the model each line as it is, with its markup and all its sentences.")
@click.option("--glossary", type=PATH, help="A table of terms, and the translation that each must have.")
@click.option("--cluster", metavar="FILE", help="Queue the work as a SLURM job, with this cluster file.")
@click.option("--nodes", type=RANKS, help="For that job.  [default: 1]")
@options(beam_option, sampling_options, direction_options, decoding_options)
@click.pass_obj
def translate(
    job: LocalJob, input: Path | None, n_best: int | None, as_is: bool, glossary: Path | None, **flags: Any
) -> None:
    """Translate lines with a model folder, a checkpoint or a run folder; or with several, as an ensemble."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming

    reading, cluster, nodes = pop_reading(flags), flags.pop("cluster"), flags.pop("nodes")
    streaming = Streaming.of("translate", **flags)
    if not (cluster or nodes):
        return streaming.translate(input, reading, n_best, as_is, glossary, job)
    if not (cluster and input and input.is_file() and streaming.output):
        raise UserError("a SLURM job needs --cluster, a file as --input, and an --output")
    streaming.check_output(input, glossary)
    from manyheads.launcher.slurm.cluster import load_cluster
    from manyheads.launcher.slurm.one_command import submit_command

    words = click.get_current_context().meta["words"]
    own = [
        w for before, w in pairwise(["", *words]) if before not in _QUEUEING and w.partition("=")[0] not in _QUEUEING
    ]
    return say(submit_command(["translate", *own], streaming.output, load_cluster(cluster), nodes or 1))
