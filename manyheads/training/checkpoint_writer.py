"""Writing one checkpoint, by all ranks together, so that it appears whole or not at all."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from manyheads.checkpoint.model_folder import ModelCard
from manyheads.checkpoint.progress import PROGRESS_FILE, Progress
from manyheads.checkpoint.retention import prune
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import OPTIMIZER, WEIGHTS, TensorIndex, TensorShard, write_index, write_tensor_shards
from manyheads.config.schema import Config
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.errors import Failure
from manyheads.files import partial_folder, publish_folder
from manyheads.lease import Lease
from manyheads.parallel.group import Group
from manyheads.parallel.watchdog import beat

KINDS = (WEIGHTS, OPTIMIZER)
Shards = dict[tuple[int, str], Iterable[TensorShard]]  # by the rank that held them, and their kind
_Written = dict[str, TensorIndex] | OSError


class CheckpointWriter:
    """One rank's part in writing a run's checkpoints. Every rank of `world` must make the same calls."""

    def __init__(self, config: Config, lease: Lease, world: Group, frozen: TensorIndex) -> None:
        """Each checkpoint will refer to the weights of `frozen`."""
        self._run = RunFolder(config.run_dir)
        self._lease = lease
        self._world = world
        self._frozen = frozen
        self._tokenizer = (config.data_dir / TOKENIZER_FILE).read_bytes()  # a save needs no other folder

    def write(self, progress: Progress, card: ModelCard, shards: Shards) -> None:
        """Write a whole checkpoint into a partial folder. `shards` is emptied, so that its memory goes early."""
        folder = self._run.checkpoint(progress.step)
        partial = partial_folder(folder)
        self._on_main(folder, self._make_room, partial)
        indexes = {kind: TensorIndex() for kind in KINDS}
        written: _Written = indexes
        try:
            for writer, kind in list(shards):
                indexes[kind].take_in(write_tensor_shards(partial, kind, writer, shards.pop((writer, kind)), beat))
        except OSError as error:
            written = OSError(f"rank {self._world.rank}: {error.strerror}")
        written = self._world.merged(written, _together)
        self._on_main(folder, self._write_records, partial, written, progress, card)

    def publish(self, step: int, config: Config) -> Path:
        """Give the written checkpoint its real name, prune the older ones by the config, and return its folder."""
        folder = self._run.checkpoint(step)
        self._on_main(folder, self._publish, folder, config)
        return folder

    def discard(self, step: int) -> None:
        """Throw the written checkpoint away."""
        folder = self._run.checkpoint(step)
        self._on_main(folder, shutil.rmtree, partial_folder(folder))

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

    def _make_room(self, partial: Path) -> None:
        """Check the lease, remove what earlier saves left half done, and make the partial folder."""
        self._lease.check()
        for leftover in partial.parent.glob(".step-*"):  # from a process that was killed as it wrote or removed
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)

    def _write_records(self, partial: Path, written: _Written, progress: Progress, card: ModelCard) -> None:
        """Write a checkpoint's indexes, card, tokenizer and progress, or raise the error that a rank met."""
        if isinstance(written, OSError):
            raise written
        write_index(partial, WEIGHTS, [written[WEIGHTS], self._frozen])
        write_index(partial, OPTIMIZER, [written[OPTIMIZER]])
        card.write_with_tokenizer(partial, self._tokenizer)
        progress.write(partial / PROGRESS_FILE)

    def _publish(self, folder: Path, config: Config) -> None:
        """Rename and prune, each only while the lease still holds."""
        self._lease.check()
        publish_folder(folder)
        self._lease.check()
        prune(self._run, config)


def _together(earlier: _Written, later: _Written) -> _Written:
    """Join two ranks' indexes, or return the first error if either met one."""
    if isinstance(earlier, OSError) or isinstance(later, OSError):
        return earlier if isinstance(earlier, OSError) else later
    return {kind: earlier[kind].take_in(later[kind]) for kind in KINDS}
