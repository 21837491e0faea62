"""Snapshots: every few steps, each rank keeps its state on its own node, and sends a copy to a rank of the next.

They spare the shared file system, and are only read after a fault. `rescue.py` then makes a checkpoint of the newest.
"""

import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.run_folder import RunFolder, settings_fingerprint
from manyheads.checkpoint.snapshot_files import SLOTS, Contents, Entry, Note, RunState, SnapshotFile, checksum
from manyheads.config.train import SNAPSHOT_SHARE
from manyheads.memory import free_memory
from manyheads.training.checkpoints import Checkpoints
from manyheads.training.trainer import Trainer

log = logging.getLogger(__name__)


class Snapshots:
    """One rank's part in taking snapshots. It shares the thread of `checkpoints`, so only one save is under way.

    A rank exchanges with two others, however many there are, and takes part in one sum.
    """

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, folder: Path | None, launch: str, step: int) -> None:
        """Clear this node's `folder`, if it has one, and make room in it. Every rank must call this."""
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._world = checkpoints.world
        self._launch = launch
        self._folder = folder
        self._ranks_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._has_copies = self._ranks_a_node < self._world.size
        self._own: list[tuple[SnapshotFile, np.ndarray]] = []  # by slot
        self._others: list[tuple[SnapshotFile, np.ndarray]] = []  # of the rank whose copies this one keeps
        self._count = 0
        self._taken_at = time.monotonic()
        self._taken_step = step
        self.step = 0  # of the newest that is whole on all ranks
        self.cost = 0.0  # of the last one, in seconds of waiting and of this rank's cores
        if folder and trainer.config.train.snapshot_every != 0:
            self._make_room(folder)

    def _make_room(self, folder: Path) -> None:
        """Create the slots of this rank's own state and of the copies that it keeps, if every node has room."""
        world = self._world
        entries = [Entry(*part[:4], len(part.values)) for part in self._trainer.stored()]
        contents = {world.rank: Contents(entries=entries)}
        if self._has_copies:
            other = (world.rank - self._ranks_a_node) % world.size
            contents[other] = world.shifted(contents[world.rank], self._ranks_a_node)
        needed = 4 * SLOTS * sum(each.size for each in contents.values())
        self.clear()
        world.max_(torch.zeros(1))  # the last launch's files must be gone before the free memory is measured
        has_room = needed <= free_memory() / 2 / self._ranks_a_node
        world.max_(torch.zeros(1))  # and no new one may be there yet
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            has_room = has_room and folder.lstat().st_uid == os.getuid()  # anyone can write to its parent
            for (rank, of_rank), slots in zip(contents.items(), (self._own, self._others), strict=False):
                for file in (SnapshotFile(folder, rank, slot) for slot in range(SLOTS) if has_room):
                    slots.append((file, file.create(of_rank.size)))
                    of_rank.write(file.contents_file)
        except OSError:
            has_room = False
        if world.max_(torch.tensor([float(not has_room)])):
            log.warning(
                "There are no snapshots, since a node has no room in %s or in its memory for %.1f GiB a rank. A fault "
                "will cost the steps since the last checkpoint",
                folder,
                needed / 2**30,
            )
            self.clear()

    def clear(self) -> None:
        """Remove this node's snapshots, and take no more."""
        self._own.clear()
        self._others.clear()
        if self._folder and os.environ.get("LOCAL_RANK", "0") == "0":
            shutil.rmtree(self._folder, ignore_errors=True)

    def is_due(self, step: int) -> bool:
        """Return whether this rank is ready for a snapshot of this step. One is taken if all are.

        There is none while a checkpoint is written, so that a run never resumes past a checkpoint that it has lost.
        """
        every = self._trainer.plan.train.snapshot_every
        if not self._own or self._checkpoints.is_busy:
            return False
        if every == "auto":
            return (time.monotonic() - self._taken_at) * SNAPSHOT_SHARE >= self.cost
        return step - self._taken_step >= every

    def take(self, progress: Progress, check: Callable[[], None]) -> None:
        """Copy this rank's state into a slot, and leave the rest to the saving thread. Every rank must call this.

        `check` is called once the state has been read, and the snapshot is dropped if it raises.
        """
        began = time.monotonic()
        slot = self._count % SLOTS
        file, values = self._own[slot]
        _withdraw(file)
        parts = [part.values for part in self._trainer.stored()]
        places = torch.from_numpy(values).split([len(part) for part in parts]) if parts else ()
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
        check()
        saved = self._checkpoints.to_save(progress) if self._world.rank == 0 else None
        waited = time.monotonic() - began
        self._checkpoints.in_background(self._complete, slot, progress.step, saved, waited)
        self._count += 1
        self._taken_at = began
        self._taken_step = progress.step

    def _complete(self, slot: int, step: int, progress: Progress | None, waited: float) -> None:
        """Vouch for a slot, and exchange copies. This runs in the saving thread."""
        began = time.thread_time()
        world = self._world
        file, values = self._own[slot]
        run_state = self._run_state(progress) if progress else None
        note = Note(launch=self._launch, step=step, ranks=world.size, crc32=checksum(values), run_state=run_state)
        is_kept = _vouch(file, note)
        moving = 0.0
        if self._has_copies:
            other_file, other_values = self._others[slot]
            _withdraw(other_file)
            other_note = world.shifted(note, self._ranks_a_node)  # after which both ranks are known to be here
            moving = -time.monotonic()  # gloo's own thread does the work, and shares the network with the steps
            world.shift(torch.from_numpy(values), torch.from_numpy(other_values), self._ranks_a_node)
            moving += time.monotonic()
            is_kept &= _vouch(other_file, other_note)
        # The other slot may be overwritten once this one is whole everywhere.
        if world.max_(torch.tensor([float(not is_kept)])):
            log.warning("There are no more snapshots, since a node can no longer write to %s", self._folder)
            self.clear()
            return
        self.step = step
        self.cost = waited + time.thread_time() - began + moving

    def _run_state(self, progress: Progress) -> RunState:
        """Return what the first rank keeps besides its tensors."""
        plan = self._trainer.plan
        return RunState(
            progress=progress,
            card=self._checkpoints.card(progress.step),
            after_checkpoint=RunFolder(plan.run_dir).last_step(),
            settings=settings_fingerprint(plan, progress.step),
        )


def _withdraw(file: SnapshotFile) -> None:
    """Remove the note of a slot that is about to be overwritten. One that stays will fail its checksum."""
    with suppress(OSError):
        file.note_file.unlink()


def _vouch(file: SnapshotFile, note: Note) -> bool:
    """Write a slot's note, and return whether the slot is there. Another program may have cleared it away."""
    with suppress(OSError):
        note.write(file.note_file)
        return file.exists()
    return False
