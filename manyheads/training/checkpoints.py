"""Saving and resuming, by all ranks together. Each writes and reads only what it holds."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from manyheads.checkpoint.damage import refuse_to_start_over
from manyheads.checkpoint.model_folder import ModelCard, ModelFolder, fingerprint_at
from manyheads.checkpoint.progress import DIVERGENCE_ADVICE, PROGRESS_FILE, Progress
from manyheads.checkpoint.retention import RESUMABLE, prune
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import (
    OPTIMIZER,
    WEIGHTS,
    TensorIndex,
    TensorReader,
    TensorShard,
    write_index,
    write_tensor_shards,
)
from manyheads.data.manifest import Manifest
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import Damaged, Failure
from manyheads.files import partial_folder, publish_folder, set_aside
from manyheads.lease import Lease
from manyheads.memory import free_memory
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat
from manyheads.training.trainer import Trainer

log = logging.getLogger(__name__)

_KINDS = (WEIGHTS, OPTIMIZER)
_Shards = dict[str, Iterable[TensorShard]]  # by kind
_Written = dict[str, TensorIndex] | OSError


class Checkpoints:
    """One rank's part in saving a run's checkpoints, and in restoring from them.

    A thread on each rank does the saving, one checkpoint at a time. The threads have a group of their own.
    """

    def __init__(self, run: RunFolder, lease: Lease, trainer: Trainer, frozen: TensorIndex | None = None) -> None:
        """Set up the saving thread and its group. Each checkpoint will refer to the weights of `frozen`."""
        self._run = run
        self._lease = lease
        self._trainer = trainer
        self._frozen = frozen or TensorIndex()
        self._world = trainer.grid.on_the_host()
        self._writer = ThreadPoolExecutor(1, "checkpoint", trainer.grid.backend.start_thread)
        self._saving: Future | None = None
        self.saved_at = time.monotonic()
        self._tokenizer = (trainer.config.data_dir / TOKENIZER_FILE).read_bytes()  # a save needs no other folder
        self._added_characters = Manifest.of(trainer.plan.data_dir).added_characters

    def save(self, progress: Progress, in_background: bool, then: Callable[[int, Path], object] | None = None) -> None:
        """Begin to save a checkpoint of this step. Every rank must call this.

        It returns once this rank's state is copied; or once that is written, if there is no room for a copy or
        `in_background` is false.

        `then` is given the step and the folder, once that is whole.
        """
        self.finish()
        has_copy = in_background and self._has_room_for_a_copy()
        self._saving = self._writer.submit(self._save, self._snapshot(progress), self._state(has_copy), then)
        if not has_copy:
            wait([self._saving])
        self.saved_at = time.monotonic()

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
        self._writer.shutdown()

    def try_saving(self, progress: Progress) -> None:
        """Write a whole checkpoint and throw it away, so that a run which cannot save fails at once."""
        folder = self._run.checkpoint(progress.step)
        self._write(folder, progress, self._state(copy=False))
        self._on_main(folder, shutil.rmtree, partial_folder(folder))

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
        world = self._world
        sound = Progress(data_fingerprint=progress.data_fingerprint)
        if progress.newest_sound:
            if problem := _problem(folder, world):
                raise Failure(f"training has diverged at step {progress.step}, and cannot roll back: {problem}")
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
        """Raise a `Failure` if `train.init_from` no longer has the weights that the run began from."""
        start = self._trainer.config.train.init_from
        if start and self._world.from_first(lambda: fingerprint_at(start)) != progress.start:
            raise Failure(
                f"training has diverged at step {progress.step}, and cannot roll back to its first weights, since "
                f"train.init_from={start} has changed or gone. {DIVERGENCE_ADVICE}"
            )

    def check_lease(self) -> None:
        """Raise on the main rank if it is known that another trainer has taken the folder over."""
        if self._world.rank == 0:
            self._lease.check_quickly()

    def _has_room_for_a_copy(self) -> bool:
        """Return whether this rank's state fits in `train.checkpoint_copy_gib` and half its share of free memory."""
        size = sum(part.values.nbytes for part in self._trainer.stored())
        free = free_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return size <= min(self._trainer.config.train.checkpoint_copy_gib * 2**30, free / 2)

    def _snapshot(self, progress: Progress) -> Progress:
        """Return a copy of the progress to save, with the trainer's present settings and fingerprints."""
        trainer = self._trainer
        settings = {
            "loss_scale": trainer.engine.state.loss_scale,
            "precision": trainer.precision,
            "routes": trainer.routes,
        }
        fingerprints = {"teacher": trainer.loss.fingerprint, "data_fingerprint": trainer.manifest.fingerprint}
        return progress.model_copy(update=settings | fingerprints, deep=True)

    def _state(self, copy: bool) -> _Shards:
        """Return this rank's shards by kind, all copied to the host at once if `copy` is set.

        Without a copy, shards leave the device one at a time, as they are written.
        """
        if copy:
            return {kind: list(self._shards(kind, copy=True)) for kind in _KINDS}
        return {kind: self._shards(kind, copy=False) for kind in _KINDS}

    def _save(self, progress: Progress, state: _Shards, then: Callable | None) -> None:
        """Write and publish a checkpoint, and call `then`. This runs in the saving thread."""
        folder = self._run.checkpoint(progress.step)
        self._write(folder, progress, state)
        self._on_main(folder, self._publish, folder)
        if then:
            then(progress.step, folder)

    def _write(self, folder: Path, progress: Progress, state: _Shards) -> None:
        """Write a whole checkpoint into the partial folder beside `folder`. Every rank must call this."""
        partial = partial_folder(folder)
        self._on_main(folder, self._make_room, partial)
        written: _Written
        try:
            written = {
                kind: write_tensor_shards(partial, kind, self._world.rank, state.pop(kind), beat) for kind in _KINDS
            }
        except OSError as error:
            written = OSError(f"rank {self._world.rank}: {error.strerror}")
        written = self._world.merged(written, _together)
        self._on_main(folder, self._write_records, partial, written, progress)

    def _on_main(self, folder: Path, action: Callable[..., None], *arguments: Any) -> None:
        """Run one part of saving `folder` on the main rank. An `OSError` drops the save, and fails every rank."""

        def attempt() -> None:
            try:
                action(*arguments)
            except OSError as error:
                shutil.rmtree(partial_folder(folder), ignore_errors=True)
                raise Failure(
                    f"cannot save {folder}: {error}. Earlier checkpoints are intact: the same command goes on from them"
                ) from None

        self._world.from_first(attempt)

    def _shards(self, kind: str, copy: bool) -> Iterator[TensorShard]:
        """Yield this rank's shards of one kind, each moved to the host as it is asked for."""
        for part in self._trainer.stored():
            if part.kind == kind:
                yield TensorShard(part.name, part.shape, part.start, part.values.to("cpu", copy=copy).numpy())

    def _make_room(self, partial: Path) -> None:
        """Check the lease, remove what earlier saves left half done, and make the partial folder."""
        self._lease.check()
        for leftover in partial.parent.glob(".step-*"):  # from a process that was killed as it wrote or removed
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)

    def _write_records(self, partial: Path, written: _Written, progress: Progress) -> None:
        """Write a checkpoint's indexes, card, tokenizer and progress, or raise the error that a rank met."""
        if isinstance(written, OSError):
            raise written
        write_index(partial, WEIGHTS, [written[WEIGHTS], self._frozen])
        write_index(partial, OPTIMIZER, [written[OPTIMIZER]])
        self._card(progress.step).write_with_tokenizer(partial, self._tokenizer)
        progress.write(partial / PROGRESS_FILE)

    def _card(self, step: int) -> ModelCard:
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
            tags=config.data.tags if config.data.always_has_a_tag else [],
            marks_terms=config.data.augment.terms > 0,
            steps=[step],
            trained_to=step,
            precision=self._trainer.precision,
            longest=self._trainer.longest,
        )

    def _publish(self, folder: Path) -> None:
        """Give the written checkpoint its real name, and prune the older ones, while the lease still holds."""
        self._lease.check()
        publish_folder(folder)
        self._lease.check()
        prune(self._run, self._trainer.config)


def _together(earlier: _Written, later: _Written) -> _Written:
    """Join two ranks' indexes, or return the first error if either met one."""
    if isinstance(earlier, OSError) or isinstance(later, OSError):
        return earlier if isinstance(earlier, OSError) else later
    return {kind: earlier[kind].take_in(later[kind]) for kind in _KINDS}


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
