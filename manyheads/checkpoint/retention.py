"""Which checkpoints count as the last and the best, and the removal of the rest."""

from contextlib import suppress

from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER
from manyheads.config.schema import Config
from manyheads.errors import Damaged

RESUMABLE = 2  # the newest keep the optimizer's state: one to resume from, and one in case that is damaged


def saved_progress(run: RunFolder) -> dict[int, Progress]:
    """By step, oldest first, without the checkpoints whose record is damaged."""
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
    """The newest, then the scheduled ones: a run that was interrupted averages what an unbroken one does."""
    return [step for step in reversed(saved) if saved[step].scheduled or step == max(saved)]


def best_first(saved: dict[int, Progress], config: Config, by: str | None = None) -> list[int]:
    ranked = saved[max(saved)].ranked_steps(config, by) if saved else []
    return [step for step in ranked if step in saved]


def with_a_way_back(progress: Progress, run: RunFolder, config: Config, has_its_start: bool) -> Progress:
    """Have the newest checkpoint serve for rollbacks where the one that they would go to cannot.

    A run that had no `train.rollbacks` until now has kept no checkpoint for them. And step 0 has no checkpoint, so it
    is lost once `train.init_from` has changed or gone.
    """

    def is_lost(step: int) -> bool:
        return not (run.checkpoint(step) / f"{OPTIMIZER}.json").exists() if step else not has_its_start

    marks = {"newest_saved": progress.newest_saved, "newest_sound": progress.newest_sound}
    is_unmarked = progress.step >= config.train.checkpoint_every and not (progress.newest_saved or progress.rollbacks)
    lost = (key for key, step in marks.items() if is_unmarked or is_lost(step))
    return progress.model_copy(update=dict.fromkeys(lost, progress.step))


def prune(run: RunFolder, config: Config) -> None:
    saved = saved_progress(run)
    if not saved:
        return
    newest = saved[max(saved)]
    for step in [step for step in saved if any(sound < step < resumed for sound, resumed in newest.rollbacks)]:
        run.remove_checkpoint(step)  # its weights were given up
        del saved[step]
    resumable = list(saved)[-RESUMABLE:] + (
        [newest.newest_sound, newest.newest_saved] if config.train.rollbacks else []
    )
    resumable += [step for step in saved if (every := config.train.keep_optimizer_every) and step % every == 0]
    scheduled = [step for step in saved if saved[step].scheduled]
    last = scheduled[-max(config.train.keep_checkpoints, config.average.last) :]
    keep = {*resumable, *last}
    for by in {config.train.ranks_by, config.train.best_by}:  # turning the scores off must not cost the best by them
        keep.update(best_first(saved, config, by)[: config.average.best or 1])
    for step in saved:
        if step not in keep:
            run.remove_checkpoint(step)
        elif step not in resumable:
            (run.checkpoint(step) / f"{OPTIMIZER}.json").unlink(missing_ok=True)  # first, as it vouches for the rest
            for path in run.checkpoint(step).glob(f"{OPTIMIZER}-*.safetensors"):
                path.unlink()
