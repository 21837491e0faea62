"""Whether a run has been trained to its end."""

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.schema import Config
from manyheads.errors import Damaged


def is_trained(config: Config) -> bool:
    """Return whether the newest checkpoint is the last, and whole. A run that has diverged raises a `Failure`."""
    run = RunFolder(config.run_dir)
    try:
        for step in run.steps()[-1:]:
            if (progress := Progress.of(run.checkpoint(step))).is_finished(config):
                ModelFolder(run.checkpoint(step)).weights.verify()
                progress.check_has_not_diverged()
                return True
    except Damaged:
        pass  # training names it, and goes on from the checkpoint before
    return False
