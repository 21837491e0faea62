"""The mean of several checkpoints, as a model folder."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.retention import best_first, last_first, saved_progress
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, write_index, write_tensor_shards
from manyheads.config.schema import Config
from manyheads.errors import Damaged, UserError
from manyheads.files import atomic_folder
from manyheads.lease import Lease

log = logging.getLogger(__name__)

_CHUNK = 1 << 22  # elements summed at once


def average(config: Config, redo: bool = True) -> ModelFolder:
    """Write the run's `model` folder. Without `redo`, keep one that is whole and from the same checkpoints."""
    run = RunFolder(config.run_dir)
    with Lease(run / ".model.lease", wait=True):
        sources = _choose(run, config)
        steps = [source.card.steps[0] for source in sources]
        card = sources[-1].card.model_copy(
            update={"steps": steps, "trained_to": run.steps()[-1], "decode": config.decode}
        )
        if not redo and (existing := _whole(run / "model")) and existing.card == card:
            log.info("%s is up to date", existing.path)
            return existing
        with atomic_folder(run / "model") as folder:
            write_index(folder, WEIGHTS, [write_tensor_shards(folder, WEIGHTS, 0, _means(sources))])
            card.write_with_tokenizer(folder, sources[-1].tokenizer_file.read_bytes())
    log.info("Averaged %s %s into %s", "steps" if steps[1:] else "step", ", ".join(map(str, steps)), run / "model")
    return ModelFolder(run / "model")


def _choose(run: RunFolder, config: Config) -> list[ModelFolder]:
    saved = saved_progress(run)
    for step in set(run.steps()) - set(saved):
        log.warning("Passing over %s: its progress record is damaged", run.checkpoint(step))
    wanted = config.average.best or config.average.last
    chosen: list[ModelFolder] = []
    for step in best_first(saved, config) if config.average.best else last_first(saved):
        if len(chosen) < wanted and (source := _whole(run.checkpoint(step))):
            chosen.append(source)
    kind = "validated checkpoint" if config.average.best else "checkpoint"
    if not chosen:
        raise UserError(f"{run.path} has no whole {kind} to average")
    if len(chosen) < wanted:
        log.warning("Asked for %d %ss to average, but the run has %d", wanted, kind, len(chosen))
    return sorted(chosen, key=lambda source: source.card.steps)


def _whole(path: Path) -> ModelFolder | None:
    try:
        folder = ModelFolder(path)
        folder.weights.verify()
    except Damaged as error:
        if path.exists():
            log.warning("Passing over %s: %s", path.name, error)
        return None
    return folder


def _means(sources: list[ModelFolder]) -> Iterator[TensorShard]:
    for name, tensor in sorted(sources[0].weights.index.tensors.items()):
        mean = np.empty(math.prod(tensor.shape), np.float32)
        for start in range(0, len(mean), _CHUNK):
            stop = min(start + _CHUNK, len(mean))
            total = sum(source.weights.read(name, start, stop).astype(np.float64) for source in sources)
            mean[start:stop] = total / len(sources)
        yield TensorShard(name, tensor.shape, 0, mean)
