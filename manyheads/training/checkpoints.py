"""Saving and resuming, by all ranks together. Each writes and reads only what it holds."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from manyheads.checkpoint.model_folder import ModelCard, ModelFolder
from manyheads.checkpoint.progress import PROGRESS_FILE, Progress
from manyheads.checkpoint.retention import RESUMABLE, prune
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, Piece, TensorIndex, TensorReader, write_index, write_pieces
from manyheads.data.tokenizer import TOKENIZER_FILE
from manyheads.errors import Damaged, Failure, UserError
from manyheads.files import partial_folder, publish_folder
from manyheads.lease import Lease
from manyheads.parallel.deepspeed_internals import MOMENTS
from manyheads.parallel.grid import Group
from manyheads.parallel.watchdog import beat
from manyheads.training.learner import Learner

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, run: RunFolder, lease: Lease, learner: Learner) -> None:
        self._run, self._lease, self._learner = run, lease, learner
        self._world = learner.grid.world

    def save(self, progress: Progress) -> None:
        folder = self._run.checkpoint(progress.step)
        self._write(folder, progress)
        self._on_main(folder, self._publish, folder)

    def try_saving(self, progress: Progress) -> None:
        """Write a whole checkpoint, and throw it away."""
        folder = self._run.checkpoint(progress.step)
        self._write(folder, progress)
        self._on_main(folder, shutil.rmtree, partial_folder(folder))

    def restore(self, progress: Progress) -> None:
        learner = self._learner
        if progress.step:
            folder = self._run.checkpoint(progress.step)
            learner.load(TensorReader(folder, WEIGHTS), TensorReader(folder, OPTIMIZER))
        else:
            learner.start_afresh()
        learner.engine.state.restart(progress.adam_steps, progress.loss_scale)

    def _write(self, folder: Path, progress: Progress) -> None:
        partial, state = partial_folder(folder), self._learner.engine.state
        self._on_main(folder, self._make_room, partial)
        written: dict[str, TensorIndex] | OSError
        try:
            written = {
                kind: write_pieces(partial, kind, self._world.rank, self._pieces(kind), beat)
                for kind in (WEIGHTS, OPTIMIZER)
            }
        except OSError as error:
            written = error
        progress = progress.model_copy(update={"adam_steps": state.adam_steps, "loss_scale": state.loss_scale})
        self._on_main(folder, self._describe, partial, self._world.gather(written), progress)

    def _on_main(self, folder: Path, action: Callable[..., None], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                action(*arguments)
            except OSError as error:
                shutil.rmtree(partial_folder(folder), ignore_errors=True)
                raise Failure(
                    f"cannot save {folder}: {error}. Earlier checkpoints are intact: the same command goes on from them"
                ) from None

        self._world.from_first(attempt)

    def _pieces(self, kind: str) -> Iterator[Piece]:
        for fragment in self._learner.engine.fragments():
            moments = {
                f"{fragment.name}.{name}": values for name, values in zip(MOMENTS, fragment.moments, strict=True)
            }
            for name, values in ({fragment.name: fragment.weights} if kind == WEIGHTS else moments).items():
                if not fragment.is_copy:
                    yield Piece(name, fragment.placement.shape, fragment.start, values.cpu().numpy())

    def _make_room(self, partial: Path) -> None:
        self._lease.check()
        for leftover in partial.parent.glob(".step-*"):  # from a process that was killed as it wrote or removed
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)

    def _describe(self, partial: Path, written: list[Any], progress: Progress) -> None:
        for rank, outcome in enumerate(written):
            if isinstance(outcome, OSError):
                raise OSError(f"rank {rank}: {outcome.strerror}")
        for kind in (WEIGHTS, OPTIMIZER):
            write_index(partial, kind, [indexes[kind] for indexes in written])
        config, manifest = self._learner.config, self._learner.manifest
        tags = {corpus.tag for corpus in config.data.train}
        card = ModelCard(
            model=config.model,
            decode=config.decode,
            vocab_size=manifest.vocab_size,
            tokenizer_sha256=manifest.tokenizer_sha256,
            source_lang=config.data.source_lang,
            target_lang=config.data.target_lang,
            prefix=config.data.prefix,
            tags=sorted(filter(None, tags)) if all(tags) else [],
            steps=[progress.step],
            trained_to=progress.step,
        )
        card.write_with_tokenizer(partial, config.data_dir / TOKENIZER_FILE)
        progress.write(partial / PROGRESS_FILE)

    def _publish(self, folder: Path) -> None:
        self._lease.check()
        publish_folder(folder)
        prune(self._run, self._learner.config)


def find_progress(run: RunFolder, data_fingerprint: str, world: Group) -> Progress:
    """That of the newest whole checkpoint, or of a run that has not begun. Damaged ones are named and set aside."""
    steps = world.from_first(run.steps)
    damaged = []
    for step in reversed(steps[-RESUMABLE:]):
        folder = run.checkpoint(step)
        if not (problems := [problem for problem in world.gather(_problem(folder, world)) if problem]):
            break
        log.warning("Passing over the checkpoint %s: %s", folder.name, problems[0])
        damaged.append(folder)
    else:
        if len(steps) > len(damaged):
            raise UserError(
                f"{run.path} has no whole checkpoint with Adam's moments. To go on from older weights, "
                f"start a new run_dir with train.init_from={run.checkpoint(steps[-RESUMABLE - 1])}"
            )
        folder = None
    world.from_first(lambda: [path.rename(f"{path}-{uuid.uuid4().hex[:4]}.damaged") for path in damaged])
    return Progress.of(folder) if folder else Progress(data_fingerprint=data_fingerprint)


def _problem(folder: Path, world: Group) -> str | None:
    try:
        Progress.of(folder)
        for tensors in (ModelFolder(folder).weights, TensorReader(folder, OPTIMIZER)):
            tensors.verify(world.rank, world.size, beat)
    except Damaged as error:
        return str(error)
    return None
