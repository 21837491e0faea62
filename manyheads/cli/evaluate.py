from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import PATH, import_option, overrides_argument, say, spread_options
from manyheads.ranks.job import LocalJob


@click.command()
@click.argument("model", type=PATH, metavar="RUN_OR_MODEL")
@overrides_argument
@click.option("--config", "source", metavar="CONFIG", help="Whose test sets to use.  [default: the run's]")
@click.option("--output", type=PATH, help="A folder for the answers and scores.json.  [default: a run's own]")
@spread_options
@import_option
@click.pass_obj
def evaluate(
    job: LocalJob, model: Path, overrides: tuple[str, ...], source: str | None, output: Path | None, **spread: Any
) -> None:
    """Answer and score test sets with a run, one of its checkpoints, or any model folder."""
    from manyheads.inference.layout import InferenceLayout
    from manyheads.workflow import evaluation

    config = evaluation.config_for(model, source, overrides)
    _, scores = evaluation.evaluate(config, InferenceLayout(**spread), job, path=model, output=output)
    say(evaluation.describe_test_sets(scores, config))
