"""Which checkpoints count as the last and the best, and the removal of the rest."""

from contextlib import suppress
from pathlib import Path

from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER
from manyheads.config.schema import Config
from manyheads.config.train import TrainConfig
from manyheads.errors import Damaged

RESUMABLE = 2  # the newest keep the optimizer's state: one to resume from, and one in case that is damaged


def saved_progress(run: RunFolder) -> dict[int, Progress]:
    """Return each checkpoint's progress by step, oldest first, but for those whose record is damaged."""
    saved = {}
    for step in run.steps():
        with suppress(Damaged):
            saved[step] = Progress.of(run.checkpoint(step))
    return saved


def is_finished(config: Config) -> bool:
    """Return whether the run's newest checkpoint says that training is done. Its weights are not checked."""
    run = RunFolder(config.run_dir)
    with suppress(Damaged):
        return Progress.of(run.checkpoint(run.last_step())).is_finished(config)
    return False


def last_first(saved: dict[int, Progress]) -> list[int]:
    """Return the newest checkpoint's step, and then those of the scheduled ones, newest first.

    So a run that was interrupted averages what an unbroken one does.
    """
    return [step for step in reversed(saved) if saved[step].scheduled or step == max(saved)]


def best_first(saved: dict[int, Progress], config: Config, by: str | None = None) -> list[int]:
    """Return the steps of the validated checkpoints, best first by the score `by`, or else by the config's."""
    ranked = saved[max(saved)].ranked_steps(config, by) if saved else []
    return [step for step in ranked if step in saved]


def with_a_way_back(progress: Progress, run: RunFolder, checkpoint_every: int, has_its_start: bool) -> Progress:
    """Return the progress with its newest checkpoint marked for rollbacks, where the marked one cannot serve.

    A run that had no `train.rollbacks` until now has kept no checkpoint for them. And step 0 has no checkpoint, so it
    is lost once `train.init_from` has changed or gone.
    """

    def is_lost(step: int) -> bool:
        if not step:
            return not has_its_start
        return not (run.checkpoint(step) / f"{OPTIMIZER}.json").exists()

    marks = {"newest_saved": progress.newest_saved, "newest_sound": progress.newest_sound}
    is_unmarked = progress.step >= checkpoint_every and not (progress.newest_saved or progress.rollbacks)
    lost = (key for key, step in marks.items() if is_unmarked or is_lost(step))
    return progress.model_copy(update=dict.fromkeys(lost, progress.step))


def prune(run: RunFolder, config: Config) -> None:
    """Remove the checkpoints that are no longer needed, and the optimizer's state from those kept for their weights."""
    saved = saved_progress(run)
    if not saved:
        return
    newest = saved[max(saved)]
    for step in list(saved):
        if any(sound < step < resumed for sound, resumed in newest.rollbacks):
            run.remove_checkpoint(step)  # its weights were given up
            del saved[step]
    resumable = _steps_to_resume_from(list(saved), newest, config.train)
    scheduled = [step for step in saved if saved[step].scheduled]
    last = scheduled[-max(config.train.keep_checkpoints, config.average.last) :]
    keep = {*resumable, *last}
    for by in {config.train.ranks_by, config.train.best_by}:  # turning the scores off must not cost the best by them
        keep.update(best_first(saved, config, by)[: config.average.best or 1])
    for step in saved:
        if step not in keep:
            run.remove_checkpoint(step)
        elif step not in resumable:
            _remove_optimizer_state(run.checkpoint(step))


def _steps_to_resume_from(steps: list[int], newest: Progress, train: TrainConfig) -> list[int]:
    """Return the steps whose checkpoints keep the optimizer's state."""
    resumable = steps[-RESUMABLE:]
    if train.rollbacks:
        resumable += [newest.newest_sound, newest.newest_saved]
    if train.keep_optimizer_every:
        resumable += [step for step in steps if step % train.keep_optimizer_every == 0]
    return resumable


def _remove_optimizer_state(checkpoint: Path) -> None:
    (checkpoint / f"{OPTIMIZER}.json").unlink(missing_ok=True)  # first, as it vouches for the rest
    for path in checkpoint.glob(f"{OPTIMIZER}-*.safetensors"):
        path.unlink()
