"""A run's frozen weights. They are written once, beside the checkpoints, which refer to them.

Training has them only in its working type, so they are copied in fp32 from where they came from.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.starting_weights import StartingWeights
from manyheads.checkpoint.tensors import (
    WEIGHTS,
    TensorIndex,
    TensorReader,
    TensorShard,
    files_for,
    write_index,
    write_tensor_file,
)
from manyheads.config.schema import Config
from manyheads.data.manifest import Manifest
from manyheads.errors import Damaged, Failure
from manyheads.files import partial_folder, publish_folder, remove_folder
from manyheads.model.description import describe
from manyheads.optim.update_rule import is_frozen
from manyheads.parallel.group import Group
from manyheads.parallel.parameters import Read
from manyheads.parallel.watchdog import beat

log = logging.getLogger(__name__)

FOLDER = "frozen"
_FROM_A_CHECKPOINT = f"../{FOLDER}"


class FrozenWeights:
    """The folder of a run's frozen weights, which this writes and repairs.

    Every rank makes the same calls, and takes its turn at the files. They are the same on any layout.
    """

    def __init__(self, config: Config, world: Group) -> None:
        self._config = config
        self._world = world
        self._manifest = Manifest.of(config.data_dir)
        self._run = RunFolder(config.run_dir)
        self._folder = config.run_dir / "checkpoints" / FOLDER
        model = describe(config.resolved_model(len(self._manifest.labels)), self._manifest.vocab_size)
        self._shapes = {
            name: placement.shape
            for name, placement in model.placements.items()
            if is_frozen(config.train, name, placement)
        }

    def repair(self) -> None:
        """Write the frozen weights again if they are damaged, and if their source still gives the very same bytes."""
        if not self._shapes:
            return
        expected_files = self._world.from_first(self._files_referred_to)
        if not expected_files:
            return
        is_damaged = self._world.merged(self._is_damaged(), max)
        if not self._world.from_first(lambda: is_damaged and self._has_its_start()):
            return
        if self._write(self._first_weights()).seen_from(_FROM_A_CHECKPOINT).files == expected_files:
            log.warning("%s was damaged, and has been made again from train.init_from", self._folder)
            self._world.from_first(lambda: publish_folder(self._folder))
        self._world.from_first(lambda: remove_folder(partial_folder(self._folder)))

    def index(self, step: int) -> TensorIndex:
        """Return the index by which checkpoints after `step` refer to the frozen weights. Write those if need be.

        A checkpoint of format 1 holds its frozen weights itself, so they are copied from there.
        """
        if not self._shapes:
            return TensorIndex()
        if not step or not self._world.from_first(self._files_referred_to):
            stored = TensorReader(self._run.checkpoint(step), WEIGHTS) if step else None
            self._write(stored.of if stored else self._first_weights())
            self._world.from_first(lambda: publish_folder(self._folder))
        return self._world.from_first(lambda: TensorReader(self._folder, WEIGHTS).index.seen_from(_FROM_A_CHECKPOINT))

    def _files_referred_to(self) -> dict[str, str]:
        """Return the frozen files, with their hashes, that the newest readable checkpoint refers to."""
        for step in reversed(self._run.steps()):
            with suppress(Damaged):
                files = TensorReader(self._run.checkpoint(step), WEIGHTS).index.files
                return {name: sha256 for name, sha256 in files.items() if name.startswith(_FROM_A_CHECKPOINT)}
        return {}

    def _first_weights(self) -> Callable[[str], Read]:
        return StartingWeights(self._config, self._manifest).of

    def _has_its_start(self) -> bool:
        """Return whether the run's first weights can still be had: `train.init_from` is whole, or there is none."""
        try:
            if start := self._config.train.init_from:
                ModelFolder.find(start).weights.glance()
        except Failure:
            return False
        return True

    def _is_damaged(self) -> bool:
        """Return whether any of this rank's share of the frozen files is damaged or gone."""
        try:
            TensorReader(self._folder, WEIGHTS).verify(self._world.rank, self._world.size, beat)
        except Damaged:
            return True
        return False

    def _write(self, source: Callable[[str], Read]) -> TensorIndex:
        """Write the frozen weights from `source` into the partial folder, and return their index."""
        world = self._world
        folder = partial_folder(self._folder)
        world.from_first(lambda: remove_folder(folder))
        world.from_first(lambda: folder.mkdir(parents=True))
        own_indexes = []
        for number, parts in list(enumerate(files_for(self._shapes)))[world.rank :: world.size]:
            shards = [TensorShard(name, self._shapes[name], at, source(name)(at, stop)) for name, at, stop in parts]
            own_indexes.append(write_tensor_file(folder, WEIGHTS, 0, number, shards))
            beat()
        written = world.merged(own_indexes, list.__add__)
        world.from_first(lambda: write_index(folder, WEIGHTS, written))
        return world.from_first(lambda: TensorReader(folder, WEIGHTS).index)
