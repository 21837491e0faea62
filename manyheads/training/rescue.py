"""After a fault, making a checkpoint of the newest snapshot that the nodes still have whole between them.

It is then an ordinary checkpoint, so the run goes on from it on any layout.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from manyheads.checkpoint.launches import launches_of
from manyheads.checkpoint.run_folder import RunFolder, settings_fingerprint
from manyheads.checkpoint.snapshot_files import Note, RunState, SnapshotFile, files_in
from manyheads.config.schema import Config
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat
from manyheads.training.checkpoint_writer import KINDS, CheckpointWriter

log = logging.getLogger(__name__)


class _Choice(NamedTuple):
    """A snapshot, and for each rank of its launch, the present rank that has its state."""

    run_state: RunState
    holders: dict[int, int]


_Found = dict[tuple[int, int], tuple[int, Note]]  # by a step and a rank of its launch: who has it now, and its note


def rescue(config: Config, folder: Path, world: Group, writer: Callable[[], CheckpointWriter]) -> None:
    """Save the last launch's newest whole snapshot as a checkpoint, if there is one. Every rank must call this."""
    launch = world.from_first(lambda: next((each.name for each in reversed(launches_of(config.run_dir))), ""))
    own: dict[tuple[int, int], SnapshotFile] = {}
    found: _Found = {}
    for file in files_in(folder):
        is_its_turn = file.rank % int(os.environ["LOCAL_WORLD_SIZE"]) == int(os.environ["LOCAL_RANK"])
        note = file.whole_note() if is_its_turn else None
        beat()
        if note and note.launch == launch:
            own[note.step, file.rank] = file
            found[note.step, file.rank] = world.rank, note
    found = world.merged(found, lambda earlier, later: later | earlier)
    choice = world.from_first(lambda: _newest(found, config))
    if not choice:
        if world.from_first(lambda: _loses_steps(found, config)):
            log.warning("No snapshot can be used, so the run goes on from its last checkpoint")
        return
    progress = choice.run_state.progress
    ranks = [rank for rank, holder in choice.holders.items() if holder == world.rank]
    shards = {(rank, kind): own[progress.step, rank].shards(kind) for rank in ranks for kind in KINDS}
    checkpoint = writer()
    checkpoint.write(progress, choice.run_state.card, dict(shards))
    checkpoint.publish(progress.step, config)
    log.info("Saved step %d from the snapshots that the nodes had kept", progress.step)


def _loses_steps(found: _Found, config: Config) -> bool:
    """Return whether the last launch had come further than the newest checkpoint, and ended in a fault."""
    newest = RunFolder(config.run_dir).last_step()
    recorded = [launch.step for launch in launches_of(config.run_dir)[-1:] if not launch.has_ended]
    return any(step > newest for step in (*recorded, *(step for step, _ in found)))


def _newest(found: _Found, config: Config) -> _Choice | None:
    """Return the newest snapshot that is whole, and that continues the run as its folder and its config now have it."""
    newest_checkpoint = RunFolder(config.run_dir).last_step()
    for step in sorted((step for step, rank in found if rank == 0), reverse=True):
        _, note = found[step, 0]
        run_state = note.run_state
        assert run_state
        is_whole = all((step, rank) in found for rank in range(note.ranks))
        continues_the_run = run_state.after_checkpoint == newest_checkpoint < step <= config.train.steps
        if is_whole and continues_the_run and run_state.settings == settings_fingerprint(config, step):
            return _Choice(run_state, {rank: found[step, rank][0] for rank in range(note.ranks)})
    return None
