"""`manyheads branch`: a new run that has come as far as one checkpoint of another."""

import shutil
from pathlib import Path

from manyheads.checkpoint.damage import damage_of
from manyheads.checkpoint.progress import PROGRESS_FILE, Progress
from manyheads.checkpoint.run_folder import RunFolder, dump_config
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorReader
from manyheads.errors import UserError
from manyheads.files import new_folder, sync, write_text


def branch(path: Path, output: Path) -> int:
    """From a checkpoint, or from a run's newest. It shares that run's data folder. Returns the step."""
    path = path.resolve()
    run = RunFolder(path if RunFolder(path).steps() else path.parent.parent)
    full = [run.checkpoint(step) for step in run.steps() if (run.checkpoint(step) / f"{OPTIMIZER}.json").exists()]
    if not full:
        raise UserError(f"{path} is neither a run folder with a checkpoint, nor a checkpoint within one")
    if (checkpoint := full[-1] if path == run.path else path) not in full:
        raise UserError(
            f"{path} no longer has the optimizer's state, and {', '.join(each.name for each in full)} do. "
            "To start from its weights alone, use train.init_from. To keep more, set train.keep_optimizer_every"
        )
    if damage := damage_of(checkpoint, to_resume=True):
        raise UserError(damage)
    config, progress = run.read_config([f"data.dir={run.read_config().data_dir}"]), Progress.of(checkpoint)
    folders = {
        checkpoint,
        *((checkpoint / name).resolve().parent for name in TensorReader(checkpoint, WEIGHTS).index.files),
    }
    with new_folder(output) as new:
        for folder in folders:  # with any frozen weights
            for file in shutil.copytree(folder, new / "checkpoints" / folder.name).iterdir():
                sync(file)
        # It has no earlier checkpoint to roll back to.
        own = progress.model_copy(update=dict.fromkeys(("newest_saved", "newest_sound"), progress.step))
        own.write(RunFolder(new).checkpoint(progress.step) / PROGRESS_FILE)
        for log in run.path.glob("metrics.jsonl"):  # training forgets what came after the checkpoint
            shutil.copy(log, new)
        write_text(RunFolder(new).config_file, dump_config(config.model_copy(update={"run_dir": output.absolute()})))
    return progress.step
