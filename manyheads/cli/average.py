"""The `manyheads average` command."""

from pathlib import Path

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import COUNT, PATH
from manyheads.errors import UserError
from manyheads.ranks.job import LocalJob


@click.command()
@click.argument("run_dir", type=PATH)
@click.option("--last", type=COUNT, metavar="N", help="Average the last N checkpoints.")
@click.option("--best", type=COUNT, metavar="N", help="Average the N checkpoints with the best validation scores.")
@click.pass_obj
def average(job: LocalJob, run_dir: Path, last: int | None, best: int | None) -> None:
    """Average checkpoints into RUN_DIR/model. A choice by --last or --best holds for later commands too."""
    with importing_quickly():
        from manyheads.checkpoint.average import average
        from manyheads.checkpoint.run_folder import RunFolder
        from manyheads.config.average import AverageConfig
        from manyheads.config.reading import validate

    if last and best:
        raise UserError("give --last or --best, not both")
    config = RunFolder(run_dir).read_config()
    by_hand = None
    if last or best:
        values = {"last": last or config.average.last, "best": best}
        by_hand = validate(AverageConfig, values, "average")
        if best and not (config.data.valid and config.train.validate_every):
            raise UserError("--best needs validation scores: set data.valid and train.validate_every")
    average(config, by_hand, job)
