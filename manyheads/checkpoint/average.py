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
        config = config.model_copy(update={"average": workers.once(lambda: _choice(run, config.average, by_hand))})
        existing = _whole(target, workers)
        if existing and workers.once(lambda: _is_current(existing, run, config)):
            if (card := existing.card.model_copy(update={"decode": config.decode})) != existing.card:
                workers.once(lambda: card.write(target / MODEL_FILE))
            log.info("%s is up to date", target)
            return workers.once(lambda: ModelFolder(target))

        mean = _Mean(_choose(run, config, workers))
        card = workers.once(lambda: mean.card(run)).model_copy(update={"decode": config.decode})
        with workers.held_by_first(atomic_folder(target)):
            mean.write(partial_folder(target), card, workers)
            workers.once(lambda: _keep_what_is_not_replaced(target, existing.card if existing else None, card))
            workers.once(lease.check)
    log.info("Averaged %s %s into %s", "steps" if card.steps[1:] else "step", ", ".join(map(str, card.steps)), target)
    return workers.once(lambda: ModelFolder(target))


class _ByHand(Record):
    choice: AverageConfig
    in_place_of: AverageConfig  # the config's


def _choice(run: RunFolder, configs: AverageConfig, by_hand: AverageConfig | None) -> AverageConfig:
    path = run / CHOICE_FILE
    if by_hand:
        _ByHand(choice=by_hand, in_place_of=configs).write(path)
        return by_hand
    if not path.exists():
        return configs
    try:
        recorded = _ByHand.read(path)
    except Damaged as error:
        raise Damaged(f"{error}. Give `average` its --last or --best again, or remove the file") from None
    if recorded.in_place_of == configs:
        return recorded.choice
    path.unlink()
    return configs


def _is_current(model: ModelFolder, run: RunFolder, config: Config) -> bool:
    """Return whether it is of the checkpoints that would be chosen now. Some may have been removed or damaged since."""
    card, saved = model.card, saved_progress(run)
    if not (card.made_from and card.trained_to == run.last_step() and saved):
        return False
    as_scheduled = saved[max(saved)].model_copy(update={"scheduled": True})
    saved = dict(sorted((dict.fromkeys(card.steps, as_scheduled) | saved).items()))
    if sorted(_candidates(saved, config)[: config.average.best or config.average.last]) != card.steps:
        return False
    return all(_fingerprint(run, int(step)) in (recorded, None) for step, recorded in model.card.made_from.items())


def _fingerprint(run: RunFolder, step: int) -> str | None:
    with suppress(Damaged):
        return TensorReader(run.checkpoint(step), WEIGHTS).fingerprint
    return None


def _keep_what_is_not_replaced(target: Path, old: ModelCard | None, new: ModelCard) -> None:
    """Carry a user's own files over. Also keep an average of format 2 or earlier that may have been chosen by hand."""
    for path in foreign_files(target):
        link_or_copy(path, partial_folder(target) / path.name)
    if old and not old.made_from and old.trained_to == new.trained_to and old.steps != new.steps:
        kept = target.with_name("kept") / f"model-of-{len(old.steps)}-to-step-{old.trained_to}"
        if not kept.exists():
            link_or_copy(target, kept)
            log.info("The earlier average, of other steps, is now %s", kept)


def _candidates(saved: dict[int, Progress], config: Config) -> list[int]:
    """Return the steps in the order in which they are wanted."""
    steps = best_first(saved, config) if config.average.best else last_first(saved)
    if not config.train.averages_from:
        return steps
    return [step for step in steps if step >= config.train.averages_from] or list(saved)[-1:]


def _choose(run: RunFolder, config: Config, workers: Workers) -> list[ModelFolder]:
    saved = workers.once(lambda: saved_progress(run))
    for step in set(run.steps()) - set(saved):
        log.warning("Passing over %s: its progress record is damaged", run.checkpoint(step))
    wanted = config.average.best or config.average.last
    chosen: list[ModelFolder] = []
    for step in _candidates(saved, config):
        if len(chosen) < wanted and (source := _whole(run.checkpoint(step), workers)):
            chosen.append(source)
    kind = "validated checkpoint" if config.average.best else "checkpoint"
    if not chosen:
        raise UserError(f"{run.path} has no whole {kind} to average")
    if len(chosen) < wanted:
        which = f" from step {config.train.averages_from} on" if config.train.averages_from else ""
        log.warning("Asked for %d %ss to average, but the run has %d%s", wanted, kind, len(chosen), which)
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


class _Mean:
    def __init__(self, sources: list[ModelFolder]) -> None:
        self._sources = sources
        self._newest = sources[-1]
        card = self._newest.card
        self._adapters = SideBySide([each.weights for each in sources], card.model, card.lora) if card.lora else None
        self._shapes = self._newest.weights.index.shapes | (self._adapters.shapes if self._adapters else {})

    def card(self, run: RunFolder) -> ModelCard:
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
        own = list(enumerate(files_for(self._shapes)))[workers.rank :: workers.count]
        written = workers.each(lambda: [(number, self._write_file(folder, number, parts)) for number, parts in own])
        workers.once(lambda: write_index(folder, WEIGHTS, (index for _, index in sorted(chain(*written)))))
        workers.once(lambda: card.write_with_tokenizer(folder, self._newest.tokenizer_file.read_bytes()))

    def _write_file(self, folder: Path, number: int, parts: list[tuple[str, int, int]]) -> TensorIndex:
        shards = [
            TensorShard(name, self._shapes[name], first, self._read(name, first, last)) for name, first, last in parts
        ]
        return write_tensor_file(folder, WEIGHTS, 0, number, shards)

    def _read(self, name: str, first: int, last: int) -> np.ndarray:
        if self._adapters and name in self._adapters.shapes:
            return self._adapters.factor(name).ravel()[first:last]
        mean = np.empty(last - first, np.float32)
        for start in range(first, last, _CHUNK):
            stop = min(start + _CHUNK, last)
            total = sum(source.weights.read(name, start, stop).astype(np.float64) for source in self._sources)
            mean[start - first : stop - first] = total / len(self._sources)
        return mean
