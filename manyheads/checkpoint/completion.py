"""Whether a run has been trained to its end."""

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.schema import Config
from manyheads.errors import Damaged


def is_trained(config: Config) -> bool:
    """Return whether the newest checkpoint is the last, and whole. A run that has diverged raises a `Failure`."""
    run = RunFolder(config.run_dir)
    steps = run.steps()
    if not steps:
        return False
    newest = run.checkpoint(steps[-1])
    try:
        progress = Progress.of(newest)
        if not progress.is_finished(config):
            return False
        ModelFolder(newest).weights.verify()
        progress.check_has_not_diverged()
    except Damaged:
        return False  # training names it, and goes on from the checkpoint before
    return True
