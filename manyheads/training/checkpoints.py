"""Saving and resuming, by all ranks together. Each writes and reads only what it holds."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from manyheads.checkpoint.damage import refuse_to_start_over
from manyheads.checkpoint.model_folder import ModelCard, ModelFolder, fingerprint_at
from manyheads.checkpoint.progress import DIVERGENCE_ADVICE, Progress
from manyheads.checkpoint.retention import RESUMABLE
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorIndex, TensorReader, TensorShard
from manyheads.data.manifest import Manifest
from manyheads.errors import Damaged, Diverged
from manyheads.files import set_aside
from manyheads.lease import Lease
from manyheads.memory import free_memory
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat
from manyheads.training.checkpoint_writer import KINDS, CheckpointWriter, Shards
from manyheads.training.trainer import Trainer

log = logging.getLogger(__name__)


class Checkpoints:
    """One rank's part in saving a run's checkpoints, and in restoring from them.

    A thread on each rank does the saving, one checkpoint at a time. The threads have a group of their own.
    """

    def __init__(self, run: RunFolder, lease: Lease, trainer: Trainer, frozen: TensorIndex | None = None) -> None:
        """Set up the saving thread and its group. Each checkpoint will refer to the weights of `frozen`."""
        self._run = run
        self._lease = lease
        self._trainer = trainer
        self.world = trainer.grid.on_the_host()
        self._writer = CheckpointWriter(trainer.plan, lease, self.world, frozen or TensorIndex())
        self._thread = ThreadPoolExecutor(1, "checkpoint", trainer.grid.backend.start_thread)
        self._saving: Future | None = None
        self.saved_at = time.monotonic()
        self._added_characters = Manifest.of(trainer.plan.data_dir).added_characters

    def save(
        self,
        progress: Progress,
        in_background: bool,
        then: Callable[[int, Path], object] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Begin to save a checkpoint of this step. Every rank must call this.

        It returns once this rank's state is copied; or once that is written, if there is no room for a copy or
        `in_background` is false.

        `check` is called once the state has been read, and the checkpoint is dropped if it raises. `then` is given the
        step and the folder, once that is whole.
        """
        self.finish()
        has_copy = in_background and self._has_room_for_a_copy()
        written = threading.Event()
        is_sound: Future[bool] = Future()
        saving = self.in_background(self._save, self.to_save(progress), self._state(has_copy), written, is_sound, then)
        try:
            if not has_copy:
                written.wait()
            check()
        except BaseException:
            is_sound.set_result(False)
            raise
        is_sound.set_result(True)
        if not has_copy:
            wait([saving])
        self.saved_at = time.monotonic()

    def in_background(self, save: Callable[..., None], *arguments: Any) -> Future:
        """Have the saving thread run some kind of save, once the one before is over."""
        self.finish()
        self._saving = self._thread.submit(save, *arguments)
        return self._saving

    @property
    def is_busy(self) -> bool:
        """Whether a save is under way."""
        return bool(self._saving and not self._saving.done())

    @property
    def has_failed(self) -> bool:
        """Whether the latest save has ended in an error."""
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def finish(self) -> None:
        """Wait for the save that is under way. If it failed, this raises, on every rank."""
        if self._saving:
            self._saving.result()

    def close(self) -> None:
        """Stop the saving thread. Whatever ended the training, a save that has begun is seen to its end."""
        self._thread.shutdown()

    def try_saving(self, progress: Progress) -> None:
        """Write a whole checkpoint and throw it away, so that a run which cannot save fails at once."""
        self._writer.write(progress, self.card(progress.step), self._state(copy=False))
        self._writer.discard(progress.step)

    def restore(self, progress: Progress) -> None:
        """Load the weights and the optimizer's state of `progress.step`, or start afresh if that is 0."""
        trainer = self._trainer
        if progress.step:
            folder = self._run.checkpoint(progress.step)
            trainer.load(TensorReader(folder, WEIGHTS), TensorReader(folder, OPTIMIZER))
        else:
            trainer.start_afresh()
        trainer.engine.state.restart(progress.adam_steps, progress.loss_scale)

    def roll_back(self, progress: Progress) -> None:
        """Restore the newest checkpoint that is known to be sound, or else the run's first weights.

        `progress` is changed to record it.
        """
        self.finish()
        folder = self._run.checkpoint(progress.newest_sound)
        world = self.world
        sound = Progress(data_fingerprint=progress.data_fingerprint)
        if progress.newest_sound:
            if problem := _problem(folder, world):
                raise Diverged(f"training has diverged at step {progress.step}, and cannot roll back: {problem}")
            sound = Progress.of(folder)
            self.restore(sound)
        else:
            self._check_start(progress)
            self.restore(sound)
            self._check_start(progress)  # another run may be writing it
        progress.roll_back_to(sound)
        log.warning(
            "Rolled back to the weights of step %d, and passed over the data up to step %d", sound.step, progress.step
        )

    def _check_start(self, progress: Progress) -> None:
        """Raise `Diverged` if `train.init_from` no longer has the weights that the run began from."""
        start = self._trainer.config.train.init_from
        if start and self.world.from_first(lambda: fingerprint_at(start)) != progress.start:
            raise Diverged(
                f"training has diverged at step {progress.step}, and cannot roll back to its first weights, since "
                f"train.init_from={start} has changed or gone. {DIVERGENCE_ADVICE}"
            )

    def check_lease(self) -> None:
        """Raise on the main rank if it is known that another trainer has taken the folder over."""
        if self.world.rank == 0:
            self._lease.check_quickly()

    def _has_room_for_a_copy(self) -> bool:
        """Return whether this rank's state fits in `train.checkpoint_copy_gib` and half its share of free memory."""
        size = sum(part.values.nbytes for part in self._trainer.stored())
        free = free_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return size <= min(self._trainer.config.train.checkpoint_copy_gib * 2**30, free / 2)

    def to_save(self, progress: Progress) -> Progress:
        """Return a copy of the progress to save, with the trainer's present settings and fingerprints."""
        trainer = self._trainer
        settings = {
            "loss_scale": trainer.engine.state.loss_scale,
            "precision": trainer.precision,
            "routes": trainer.routes,
        }
        fingerprints = {"teacher": trainer.loss.fingerprint, "data_fingerprint": trainer.manifest.fingerprint}
        return progress.model_copy(update=settings | fingerprints, deep=True)

    def _state(self, copy: bool) -> Shards:
        """Return this rank's shards by kind, all copied to the host at once if `copy` is set.

        Without a copy, shards leave the device one at a time, as they are written.
        """
        by_kind = {(self.world.rank, kind): self._shards(kind, copy) for kind in KINDS}
        return {key: list(shards) if copy else shards for key, shards in by_kind.items()}

    def _save(
        self, progress: Progress, state: Shards, written: threading.Event, is_sound: Future[bool], then: Callable | None
    ) -> None:
        """Write a checkpoint, publish it if it is found sound, and call `then`. This runs in the saving thread."""
        try:
            self._writer.write(progress, self.card(progress.step), state)
        finally:
            written.set()
        if not is_sound.result():
            return
        folder = self._writer.publish(progress.step, self._trainer.config)
        if then:
            then(progress.step, folder)

    def _shards(self, kind: str, copy: bool) -> Iterator[TensorShard]:
        """Yield this rank's shards of one kind, each moved to the host as it is asked for."""
        for part in self._trainer.stored():
            if part.kind == kind:
                yield TensorShard(part.name, part.shape, part.start, part.values.to("cpu", copy=copy).numpy())

    def card(self, step: int) -> ModelCard:
        """Return the model card for the checkpoint of this step."""
        config = self._trainer.plan.at(step)
        manifest = self._trainer.manifest
        return ModelCard(
            task=config.task,
            tokenizer=config.data.vocab_type,
            labels=manifest.labels,
            max_length=config.data.max_length,
            model=config.resolved_model(len(manifest.labels)),
            lora=config.train.lora,
            decode=config.decode,
            vocab_size=manifest.vocab_size,
            tokenizer_sha256=manifest.tokenizer_sha256,
            added_characters=self._added_characters,
            source_lang=config.data.languages[0],
            target_lang=config.data.languages[1],
            prefix=config.data.prefix,
            prompt=config.data.prompt,
            chat=config.data.chat,
            tags=config.data.tags if config.data.always_has_a_tag else [],
            marks_terms=config.data.augment.terms > 0,
            context=config.data.context,
            context_sides=config.data.context_sides,
            steps=[step],
            trained_to=step,
            precision=self._trainer.precision,
            longest=self._trainer.longest,
        )


def find_progress(run: RunFolder, data_fingerprint: str, world: Group) -> Progress:
    """Return the progress of the newest whole checkpoint, or that of a run that has not begun.

    Damaged checkpoints are named and set aside. Every rank must call this.
    """
    steps = world.from_first(run.steps)
    damaged = []
    for step in reversed(steps[-RESUMABLE:]):
        folder = run.checkpoint(step)
        problem = _problem(folder, world)
        if not problem:
            break
        log.warning("Passing over the checkpoint %s: %s", folder.name, problem)
        damaged.append(folder)
    else:
        world.from_first(lambda: refuse_to_start_over(run))
        folder = None
    world.from_first(lambda: [set_aside(path) for path in damaged])
    return Progress.of(folder) if folder else Progress(data_fingerprint=data_fingerprint)


def _problem(folder: Path, world: Group) -> str | None:
    """Return what is damaged in a checkpoint, or None. The ranks share the checking, and get one answer."""
    problem: str | None = None
    try:
        Progress.of(folder)
        for tensors in (ModelFolder(folder).weights, TensorReader(folder, OPTIMIZER)):
            tensors.verify(world.rank, world.size, beat)
    except Damaged as error:
        problem = str(error)
    first = world.merged(problem, lambda earlier, later: earlier or later)
    return world.from_first(lambda: first)
