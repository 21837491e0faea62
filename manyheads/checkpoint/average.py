"""The mean of several checkpoints, as a model folder."""

import logging
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from manyheads.checkpoint.adapters import SideBySide
from manyheads.checkpoint.model_folder import MODEL_FILE, ModelCard, ModelFolder
from manyheads.checkpoint.progress import Progress
from manyheads.checkpoint.retention import best_first, last_first, saved_progress
from manyheads.checkpoint.run_folder import CHOICE_FILE, RunFolder, foreign_files
from manyheads.checkpoint.tensors import (
    WEIGHTS,
    TensorIndex,
    TensorReader,
    TensorShard,
    files_for,
    write_index,
    write_tensor_file,
)
from manyheads.config.average import AverageConfig
from manyheads.config.schema import Config
from manyheads.errors import Damaged, UserError
from manyheads.files import Record, atomic_folder, link_or_copy, partial_folder
from manyheads.lease import Lease
from manyheads.workers import ONE_WORKER, Workers

log = logging.getLogger(__name__)

_CHUNK = 1 << 22  # elements summed at once


def average(config: Config, by_hand: AverageConfig | None = None, workers: Workers = ONE_WORKER) -> ModelFolder:
    """Write the run's `model` folder, unless it is whole and from the checkpoints as they are.

    A choice `by_hand` holds from then on, until the config's own `average` changes. Workers take turns at the files,
    which are the same however many they are.
    """
    run = RunFolder(config.run_dir)
    target = run / "model"
    lease = Lease(run / ".model.lease", wait=True)
    with workers.held_by_first(lease):
        config = config.model_copy(
            update={"average": workers.once(lambda: _settings_in_force(run, config.average, by_hand))}
        )
        existing = _whole(target, workers)
        if existing and workers.once(lambda: _is_current(existing, run, config)):
            card = existing.card.model_copy(update={"decode": config.decode})
            if card != existing.card:
                workers.once(lambda: card.write(target / MODEL_FILE))
            log.info("%s is up to date", target)
            return workers.once(lambda: ModelFolder(target))

        mean = _Mean(_choose(run, config, workers))
        card = workers.once(lambda: mean.card(run)).model_copy(update={"decode": config.decode})
        with workers.held_by_first(atomic_folder(target)):
            mean.write(partial_folder(target), card, workers)
            workers.once(lambda: _keep_what_is_not_replaced(target, existing.card if existing else None, card))
            workers.once(lease.check)
    noun = "steps" if len(card.steps) > 1 else "step"
    log.info("Averaged %s %s into %s", noun, ", ".join(map(str, card.steps)), target)
    return workers.once(lambda: ModelFolder(target))


class _ByHand(Record):
    """The record of a choice of checkpoints that was made with `average --last` or `--best`."""

    choice: AverageConfig
    in_place_of: AverageConfig  # the config's


def _settings_in_force(run: RunFolder, configured: AverageConfig, by_hand: AverageConfig | None) -> AverageConfig:
    """Return the settings to average by: those given by hand, now or earlier, or else the config's.

    A new choice by hand is recorded. The record is removed once the config's settings have changed.
    """
    path = run / CHOICE_FILE
    if by_hand:
        _ByHand(choice=by_hand, in_place_of=configured).write(path)
        return by_hand
    if not path.exists():
        return configured
    try:
        recorded = _ByHand.read(path)
    except Damaged as error:
        raise Damaged(f"{error}. Give `average` its --last or --best again, or remove the file") from None
    if recorded.in_place_of == configured:
        return recorded.choice
    path.unlink()
    return configured


def _is_current(model: ModelFolder, run: RunFolder, config: Config) -> bool:
    """Return whether the average is of the checkpoints that would be chosen now.

    Some may have been removed or damaged since.
    """
    card = model.card
    saved = saved_progress(run)
    if not (card.made_from and card.trained_to == run.last_step() and saved):
        return False
    as_scheduled = saved[max(saved)].model_copy(update={"scheduled": True})
    saved = dict(sorted((dict.fromkeys(card.steps, as_scheduled) | saved).items()))
    count = config.average.best or config.average.last
    if sorted(_candidates(saved, config)[:count]) != card.steps:
        return False
    return all(_fingerprint(run, int(step)) in (recorded, None) for step, recorded in model.card.made_from.items())


def _fingerprint(run: RunFolder, step: int) -> str | None:
    """Return the fingerprint of a checkpoint's weights, or None if their index cannot be read."""
    with suppress(Damaged):
        return TensorReader(run.checkpoint(step), WEIGHTS).fingerprint
    return None


def _keep_what_is_not_replaced(target: Path, old: ModelCard | None, new: ModelCard) -> None:
    """Carry a user's own files over from the old average's folder to the new one's.

    An old average of format 2 or earlier that may have been chosen by hand is also kept, in the run's `kept` folder.
    """
    for path in foreign_files(target):
        link_or_copy(path, partial_folder(target) / path.name)
    if old and not old.made_from and old.trained_to == new.trained_to and old.steps != new.steps:
        kept = target.with_name("kept") / f"model-of-{len(old.steps)}-to-step-{old.trained_to}"
        if not kept.exists():
            link_or_copy(target, kept)
            log.info("The earlier average, of other steps, is now %s", kept)


def _candidates(saved: dict[int, Progress], config: Config) -> list[int]:
    """Return the steps of the checkpoints that may be averaged, the most wanted first."""
    steps = best_first(saved, config) if config.average.best else last_first(saved)
    if not config.train.averages_from:
        return steps
    return [step for step in steps if step >= config.train.averages_from] or list(saved)[-1:]


def _choose(run: RunFolder, config: Config, workers: Workers) -> list[ModelFolder]:
    """Return the whole checkpoints to average, oldest first. Warn if they are too few, and refuse if there is none."""
    saved = workers.once(lambda: saved_progress(run))
    for step in set(run.steps()) - set(saved):
        log.warning("Passing over %s: its progress record is damaged", run.checkpoint(step))
    wanted = config.average.best or config.average.last
    chosen: list[ModelFolder] = []
    for step in _candidates(saved, config):
        if len(chosen) >= wanted:
            break
        if source := _whole(run.checkpoint(step), workers):
            chosen.append(source)
    kind = "validated checkpoint" if config.average.best else "checkpoint"
    if not chosen:
        raise UserError(f"{run.path} has no whole {kind} to average")
    if len(chosen) < wanted:
        which = f" from step {config.train.averages_from} on" if config.train.averages_from else ""
        log.warning("Asked for %d %ss to average, but the run has %d%s", wanted, kind, len(chosen), which)
    return sorted(chosen, key=lambda source: source.card.steps)


def _whole(path: Path, workers: Workers) -> ModelFolder | None:
    """Return the model folder at `path` if all its files have their checksums, or else None."""
    try:
        folder = workers.once(lambda: ModelFolder(path))
        workers.each(lambda: folder.weights.verify(workers.rank, workers.count))
    except Damaged as error:
        if path.exists():
            log.warning("Passing over %s: %s", path.name, error)
        return None
    return folder


class _Mean:
    """The mean of some checkpoints' weights, which is computed a file at a time as it is written."""

    def __init__(self, sources: list[ModelFolder]) -> None:
        self._sources = sources
        self._newest = sources[-1]
        card = self._newest.card
        self._adapters = (
            SideBySide([source.weights for source in sources], card.model, card.lora) if card.lora else None
        )
        self._shapes = self._newest.weights.index.shapes | (self._adapters.shapes if self._adapters else {})

    def card(self, run: RunFolder) -> ModelCard:
        """Return the average's card: the newest source's, with a record of what the average is made from."""
        steps = [source.card.steps[0] for source in self._sources]
        fingerprints = {str(step): _fingerprint(run, step) for step in (*steps, run.last_step())}
        changes = {
            "steps": steps,
            "trained_to": run.last_step(),
            "made_from": {step: fingerprint for step, fingerprint in fingerprints.items() if fingerprint},
            "precision": self._newest.precision,
            "lora": self._adapters.lora if self._adapters else None,
        }
        return self._newest.card.model_copy(update=changes)

    def write(self, folder: Path, card: ModelCard, workers: Workers) -> None:
        """Write the weights, the card and the tokenizer into `folder`. Every worker must call this."""
        own_files = list(enumerate(files_for(self._shapes)))[workers.rank :: workers.count]
        written = workers.each(
            lambda: [(number, self._write_file(folder, number, parts)) for number, parts in own_files]
        )
        workers.once(lambda: write_index(folder, WEIGHTS, (index for _, index in sorted(chain(*written)))))
        workers.once(lambda: card.write_with_tokenizer(folder, self._newest.tokenizer_file.read_bytes()))

    def _write_file(self, folder: Path, number: int, parts: list[tuple[str, int, int]]) -> TensorIndex:
        """Write one file of the mean, with these (name, start, stop) ranges, and return its index."""
        shards = [
            TensorShard(name, self._shapes[name], first, self._read(name, first, last)) for name, first, last in parts
        ]
        return write_tensor_file(folder, WEIGHTS, 0, number, shards)

    def _read(self, name: str, first: int, last: int) -> np.ndarray:
        """Return a range of a tensor's mean, summed in fp64. LoRA's factors are joined instead."""
        if self._adapters and name in self._adapters.shapes:
            return self._adapters.factor(name).ravel()[first:last]
        mean = np.empty(last - first, np.float32)
        for start in range(first, last, _CHUNK):
            stop = min(start + _CHUNK, last)
            total = sum(source.weights.read(name, start, stop).astype(np.float64) for source in self._sources)
            mean[start - first : stop - first] = total / len(self._sources)
        return mean
