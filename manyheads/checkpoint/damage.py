"""What is left of a run whose files are damaged or gone, as far as a quick look can tell."""

from pathlib import Path

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.retention import RESUMABLE
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER, TensorReader
from manyheads.errors import Damaged, UserError


def damage_of(folder: Path, to_resume: bool = False) -> str | None:
    """Return what is wrong with a model folder, or None. `to_resume` also checks what training needs to go on."""
    try:
        ModelFolder(folder).weights.glance()
        if to_resume:
            Progress.of(folder)
            TensorReader(folder, OPTIMIZER).glance()
    except Damaged as error:
        return str(error)
    return None


def check_can_resume(run: RunFolder) -> None:
    """Refuse a run that has weights, but no whole checkpoint to resume from."""
    if all(damage_of(run.checkpoint(step), to_resume=True) for step in reversed(run.steps()[-RESUMABLE:])):
        refuse_to_start_over(run)


def refuse_to_start_over(run: RunFolder) -> None:
    """Raise a `UserError`, with advice, if the run has any weights. Call it when it cannot resume.

    Training from step 0 would replace the weights and the logs that the run has.
    """
    if not run.has_weights:
        return
    folders = [*map(run.checkpoint, reversed(run.steps())), run / "model"]
    whole = next((folder for folder in folders if not damage_of(folder)), None)
    if whole:
        advice = f"To go on from its weights, set another run_dir and train.init_from={whole}"
    else:
        advice = "To start again, set another run_dir"
    raise UserError(
        f"{run.path} has trained before, but has no whole checkpoint with the optimizer's state. Nothing was changed. "
        f"{advice}"
    )
