from pathlib import Path

import click

from manyheads.cli.options import COUNT, PATH
from manyheads.errors import UserError
from manyheads.launcher.job import LocalJob


@click.command()
@click.argument("run_dir", type=PATH)
@click.option("--last", type=COUNT, metavar="N", help="The last N checkpoints.")
@click.option("--best", type=COUNT, metavar="N", help="The N with the best validation scores.")
@click.pass_obj
def average(job: LocalJob, run_dir: Path, last: int | None, best: int | None) -> None:
    """Average checkpoints into RUN_DIR/model."""
    from manyheads.checkpoint.average import average
    from manyheads.checkpoint.run_folder import RunFolder

    if last and best:
        raise UserError("give --last or --best, not both")
    choice = (f"average.last={last}", "average.best=null") if last else (f"average.best={best}",) if best else ()
    average(RunFolder(run_dir).read_config(choice), workers=job)
