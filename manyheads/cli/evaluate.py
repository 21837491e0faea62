"""The `manyheads evaluate` command."""

from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import PATH, import_option, layout_options, overrides_argument, say
from manyheads.ranks.job import LocalJob


@click.command()
@click.argument("model", type=PATH, metavar="RUN_OR_MODEL")
@overrides_argument
@click.option("--config", "source", metavar="CONFIG", help="Use the test sets of this config.  [default: the run's]")
@click.option("--output", type=PATH, help="Write the answers and scores.json in this folder.  [default: a run's own]")
@layout_options
@import_option
@click.pass_obj
def evaluate(
    job: LocalJob, model: Path, overrides: tuple[str, ...], source: str | None, output: Path | None, **layout: Any
) -> None:
    """Answer and score test sets with a run, one of its checkpoints, or any model folder."""
    with importing_quickly():
        from manyheads.inference.layout import InferenceLayout
        from manyheads.workflow import evaluation

    config = evaluation.config_for(model, source, overrides)
    _, scores = evaluation.evaluate(config, InferenceLayout(**layout), job, path=model, output=output)
    say(evaluation.describe_test_sets(scores, config))
