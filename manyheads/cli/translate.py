"""The `manyheads translate` command."""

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
    glossary_options,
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
    """A command that keeps its raw arguments in `context.meta["words"]`, so that a SLURM job can repeat them."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        context.meta["words"] = list(words)
        return super().parse_args(context, words)


@click.command(cls=_KeepsItsWords)
@click.option(
    "--input",
    type=PATH,
    help="Translate this file: lines of text, a corpus, or a document such as Markdown, HTML, XLIFF, PO or subtitles.  "
    "[default: standard input]",
)
@reading_options
@click.option(
    "--n-best",
    type=click.IntRange(1, MOST_SAMPLES),
    metavar="N",
    help="Write N translations of each input, each as a line with the input's line number, a score and the text.",
)
@click.option(
    "--max-extra-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    help="Let a translation be at most N tokens longer than its source.  [default: the model's]",
)
@click.option(
    "--min-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    help="Write at least N tokens in each translation.  [default: the model's]",
)
@click.option(
    "--max-tokens", type=COUNT, metavar="N", help="Write at most N tokens in each translation.  [default: the model's]"
)
@click.option(
    "--no-repeat-ngram",
    type=click.IntRange(min=0),
    metavar="N",
    help="Write no run of N tokens twice. With 0, any repeat is allowed.  [default: the model's]",
)
@click.option("--mbr", type=click.IntRange(2, MOST_SAMPLES), metavar="N", help="Take the most central of N samples.")
@click.option("--as-is", is_flag=True, help="Give the model each line as it is, with its markup and all its sentences.")
@click.option(
    "--json", "as_json", is_flag=True, help="Write a JSON object for each line, with its scores, alignment and faults."
)
@click.option(
    "--context",
    type=click.Choice(["none", "line", "paragraph", "file"]),
    help="For a model trained with data.context, say how far back a sentence's context reaches.  [default: by the "
    "input's format]",
)
@click.option("--document-column", metavar="NAME", help="Keep each context within a document, by this column's ids.")
@click.option("--document-ids", type=PATH, help="Keep each context within a document, by this file's id for each line.")
@glossary_options
@click.option("--cluster", metavar="FILE", help="Queue the work as a SLURM job, with this cluster file.")
@click.option("--nodes", type=RANKS, help="Use this many nodes for the job of --cluster.  [default: 1]")
@options(beam_option, sampling_options, direction_options, decoding_options)
@click.pass_obj
def translate(job: LocalJob, input: Path | None, **flags: Any) -> None:
    """Translate lines or a document with a model folder, a checkpoint or a run folder. Several are an ensemble."""
    with importing_quickly():
        from manyheads.inference.streaming import Streaming
        from manyheads.inference.translating import Translating

    reading = pop_reading(flags)
    cluster = flags.pop("cluster")
    nodes = flags.pop("nodes")
    wishes = {key: flags.pop(key) for key in ("n_best", "as_is", "as_json", "glossary", "glossary_columns")}
    wishes |= {key: flags.pop(key) for key in ("context", "document_column", "document_ids")}
    streaming = Streaming.of("translate", **flags)
    translating = Translating.of(streaming, input, reading, **wishes)
    if not (cluster or nodes):
        translating.run(job)
        return
    if not (cluster and input and input.is_file() and streaming.output):
        raise UserError("a SLURM job needs --cluster, a file as --input, and an --output")
    from manyheads.launcher.slurm.cluster import load_cluster
    from manyheads.launcher.slurm.one_command import submit_command

    words = _without_queueing_options(click.get_current_context().meta["words"])
    say(submit_command(["translate", *words], streaming.output, load_cluster(cluster), nodes or 1))


def _without_queueing_options(words: list[str]) -> list[str]:
    """Return a command line without `--cluster`, `--nodes` and their values, whether those follow a space or `=`."""
    kept = []
    for before, word in pairwise(["", *words]):
        is_option = word.partition("=")[0] in _QUEUEING
        is_value = before in _QUEUEING
        if not (is_option or is_value):
            kept.append(word)
    return kept
