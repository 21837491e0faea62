from pathlib import Path
from typing import Any

import click

from manyheads.cli.options import PATH, overrides_argument, say, spread_options
from manyheads.launcher.job import LocalJob


@click.command()
@click.argument("run_dir", type=PATH)
@overrides_argument
@spread_options
@click.pass_obj
def evaluate(job: LocalJob, run_dir: Path, overrides: tuple[str, ...], **spread: Any) -> None:
    """Answer and score a run's test sets, into RUN_DIR/scores.json."""
    from manyheads.checkpoint.run_folder import RunFolder
    from manyheads.launcher import evaluation
    from manyheads.launcher.spread import Spread

    config = RunFolder(run_dir).read_config(overrides)
    _, scores = evaluation.evaluate(config, Spread(**spread), job)
    say(evaluation.describe_test_sets(scores, config))
