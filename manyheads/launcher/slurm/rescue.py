"""The program that a training job runs on its nodes before it gives them up after a fault, to save their snapshots."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder
from manyheads.config.schema import Config
from manyheads.errors import Failure, explained
from manyheads.parallel.grid import Grid
from manyheads.ranks.job import current_job
from manyheads.ranks.layout import Layout
from manyheads.ranks.logs import log_to_console
from manyheads.training.start import claim


def _on_rank(config: Config, grid: Grid) -> None:
    with ExitStack() as stack:
        claim(config, grid.on_the_host(), stack)


def main(run_dir: Path) -> None:
    """Make a checkpoint of the run's newest snapshot, on the ranks that torchrun has started."""
    job = current_job()
    log_to_console(job.rank)
    try:
        with explained():
            config = RunFolder(run_dir).read_config(WITHOUT_WATCHERS)
            job.on_ranks(partial(_on_rank, config), Layout(data=job.count))
            job.finish()
    except Failure as failure:
        job.fail(failure)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
