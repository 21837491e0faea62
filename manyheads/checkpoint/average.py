"""The mean of several checkpoints, as a model folder."""

import logging
from itertools import chain
from pathlib import Path

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.retention import best_first, last_first, saved_progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorIndex, TensorShard, files_for, write_index, write_tensor_file
from manyheads.config.schema import Config
from manyheads.errors import Damaged, UserError
from manyheads.files import atomic_folder, partial_folder
from manyheads.lease import Lease
from manyheads.workers import ONE_WORKER, Workers

log = logging.getLogger(__name__)

_CHUNK = 1 << 22  # elements summed at once


def average(config: Config, redo: bool = True, workers: Workers = ONE_WORKER) -> ModelFolder:
    """Write the run's `model` folder. Without `redo`, keep one that is whole and from the same checkpoints.

    Workers take turns at its files, which are the same however many they are.
    """
    run, target = RunFolder(config.run_dir), config.run_dir / "model"
    with workers.held_by_first(Lease(run / ".model.lease", wait=True)):
        sources = _choose(run, config, workers)
        steps = [source.card.steps[0] for source in sources]
        card = sources[-1].card.model_copy(
            update={"steps": steps, "trained_to": workers.once(run.steps)[-1], "decode": config.decode}
        )
        if not redo and (existing := _whole(target, workers)) and existing.card == card:
            log.info("%s is up to date", existing.path)
            return existing
        with workers.held_by_first(atomic_folder(target)):
            folder = partial_folder(target)
            own = list(enumerate(files_for(sources[0].weights.index.shapes)))[workers.rank :: workers.count]
            written = workers.each(lambda: [(number, _write(folder, number, parts, sources)) for number, parts in own])
            workers.once(lambda: write_index(folder, WEIGHTS, (index for _, index in sorted(chain(*written)))))
            workers.once(lambda: card.write_with_tokenizer(folder, sources[-1].tokenizer_file.read_bytes()))
    log.info("Averaged %s %s into %s", "steps" if steps[1:] else "step", ", ".join(map(str, steps)), target)
    return workers.once(lambda: ModelFolder(target))


def _choose(run: RunFolder, config: Config, workers: Workers) -> list[ModelFolder]:
    saved = workers.once(lambda: saved_progress(run))
    for step in set(run.steps()) - set(saved):
        log.warning("Passing over %s: its progress record is damaged", run.checkpoint(step))
    wanted = config.average.best or config.average.last
    chosen: list[ModelFolder] = []
    for step in best_first(saved, config) if config.average.best else last_first(saved):
        if len(chosen) < wanted and (source := _whole(run.checkpoint(step), workers)):
            chosen.append(source)
    kind = "validated checkpoint" if config.average.best else "checkpoint"
    if not chosen:
        raise UserError(f"{run.path} has no whole {kind} to average")
    if len(chosen) < wanted:
        log.warning("Asked for %d %ss to average, but the run has %d", wanted, kind, len(chosen))
    return sorted(chosen, key=lambda source: source.card.steps)


def _whole(path: Path, workers: Workers) -> ModelFolder | None:
    try:
        folder = workers.once(lambda: ModelFolder(path))
        workers.each(lambda: folder.weights.verify(workers.rank, workers.count))
    except Damaged as error:
        if path.exists():
            log.warning("Passing over %s: %s", path.name, error)
        return None
    return folder


def _write(folder: Path, number: int, parts: list[tuple[str, int, int]], sources: list[ModelFolder]) -> TensorIndex:
    shards = []
    for name, first, last in parts:
        mean = np.empty(last - first, np.float32)
        for start in range(first, last, _CHUNK):
            stop = min(start + _CHUNK, last)
            total = sum(source.weights.read(name, start, stop).astype(np.float64) for source in sources)
            mean[start - first : stop - first] = total / len(sources)
        shards.append(TensorShard(name, sources[0].weights.index.tensors[name].shape, first, mean))
    return write_tensor_file(folder, WEIGHTS, 0, number, shards)
