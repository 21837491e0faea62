"""`manyheads branch`: a new run that has come as far as one checkpoint of another."""

from pathlib import Path

from manyheads.checkpoint.damage import damage_of
from manyheads.checkpoint.progress import PROGRESS_FILE, Progress
from manyheads.checkpoint.run_folder import RunFolder, is_stored_file
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorReader
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.files import copy_file, link_or_copy, new_folder


def branch(path: Path, output: Path) -> int:
    """Make `output` a new run folder from a checkpoint, or from a run's newest, and return its step.

    The branch does not need its parent.
    """
    run, checkpoint = _find_checkpoint(path.resolve())
    config = run.read_config()
    progress = Progress.of(checkpoint)
    weights_files = TensorReader(checkpoint, WEIGHTS).index.files
    folders = {checkpoint, *((checkpoint / name).resolve().parent for name in weights_files)}
    with new_folder(output) as new:
        for folder in folders:  # with any frozen weights
            (new / "checkpoints" / folder.name).mkdir(parents=True)
            for file in filter(is_stored_file, folder.iterdir()):
                copy_file(file, new / "checkpoints" / folder.name / file.name)
        config = _with_own_data(config, new, output.absolute())
        # It has no earlier checkpoint to roll back to.
        branch_progress = progress.model_copy(update={"newest_saved": progress.step, "newest_sound": progress.step})
        branch_progress.write(RunFolder(new).checkpoint(progress.step) / PROGRESS_FILE)
        for metrics in run.path.glob("metrics.jsonl"):  # training forgets what came after the checkpoint
            copy_file(metrics, new / metrics.name)
        for test_sets in run.path.glob("test-sets"):
            link_or_copy(test_sets, new / test_sets.name)
        RunFolder(new).write_config(config)
    return progress.step


def _find_checkpoint(path: Path) -> tuple[RunFolder, Path]:
    """Return the run and the checkpoint that `path` names. Refuse a checkpoint that training cannot go on from."""
    run = RunFolder(path if RunFolder(path).steps() else path.parent.parent)
    checkpoints = [run.checkpoint(step) for step in run.steps()]
    resumable = [folder for folder in checkpoints if (folder / f"{OPTIMIZER}.json").exists()]
    if not resumable:
        raise UserError(f"{path} is neither a run folder with a checkpoint, nor a checkpoint within one")
    checkpoint = resumable[-1] if path == run.path else path
    if checkpoint not in resumable:
        names = ", ".join(folder.name for folder in resumable)
        raise UserError(
            f"{path} no longer has the optimizer's state, and {names} do. "
            "To start from its weights alone, use train.init_from. To keep more, set train.keep_optimizer_every"
        )
    if damage := damage_of(checkpoint, to_resume=True):
        raise UserError(damage)
    return run, checkpoint


def _with_own_data(config: Config, written: Path, output: Path) -> Config:
    """Return the config of a branch that is being written in `written`, and will be at `output`.

    Give the branch the data folders that lie within its parent. On one disk, that takes no more space.
    """
    moved = config.model_copy(update={"run_dir": output})
    if not config.data_dir.is_relative_to(config.run_dir):
        return moved
    for folder in {phase.data_dir for phase in config.after(0) if phase.data_dir.exists()}:
        link_or_copy(folder.resolve(), written / folder.relative_to(config.run_dir))
    data_dir = config.data.dir and output / config.data.dir.relative_to(config.run_dir)
    return moved.model_copy(update={"data": config.data.model_copy(update={"dir": data_dir})})
