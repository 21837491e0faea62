"""What a run will take and give on any layout: the disk, the passes over its corpus, and the formats to export to."""

import logging
import math
import shutil
from contextlib import suppress
from typing import Any

from manyheads.checkpoint.retention import RESUMABLE
from manyheads.config.corpora import Download
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.corpora.inputs import find_inputs
from manyheads.errors import UserError
from manyheads.files import cache_folder
from manyheads.fitting.corpus_size import bytes_a_token, unpacked_bytes
from manyheads.interop.formats import FORMATS, obstacle
from manyheads.planner.workload import Workload
from manyheads.wording import as_size

log = logging.getLogger(__name__)


def corpus_tokens_of(workload: Workload, pairs: float | None = None) -> float | None:
    """Return the tokens of an epoch on one side: by a given count of pairs, the prepared data, or the files' sizes."""
    if pairs:
        return pairs * max(workload.stored_lengths)
    if workload.manifest:
        return sum(workload.manifest.per_epoch) * workload.manifest.mean_length
    return _rough_tokens(workload.config, workload.vocab_size)


def with_estimated_steps(config: Config, pairs: float | None = None) -> Config:
    """Return the config with an estimate of the steps that its `train.epochs` take, unless its data has shown them."""
    workload = Workload.of(config, None)
    if not config.train.epochs or (workload.manifest and not pairs):
        return config
    tokens = corpus_tokens_of(workload, pairs)
    if not tokens:
        raise UserError("train.epochs needs the size of the corpus, whose files are not there: give it as --pairs")
    steps = math.ceil(config.train.epochs * tokens / config.train.batch_tokens)
    return config.with_steps(steps)


def forecast(config: Config, pairs: float | None = None) -> dict[str, Any]:
    """Estimate a run's disk space and passes over its corpus, and find what stops each export, as values for JSON.

    `pairs` is the size of a corpus that is not there yet.
    """
    workload = Workload.of(config, None)
    train = config.train
    weight_bytes = 4 * workload.model.parameter_count()
    trained_bytes = round(weight_bytes * workload.trained_share)  # frozen weights are written once
    checkpoint_bytes = trained_bytes + round(workload.optimizer_bytes * workload.model.parameter_count())
    resumable, weights_only = _most_checkpoints(config)
    frozen_and_averaged_bytes = 2 * weight_bytes - trained_bytes
    corpus_tokens = corpus_tokens_of(workload, pairs)
    tokens = train.steps * train.batch_tokens
    return {
        "checkpoint_bytes": checkpoint_bytes,
        "disk_bytes": resumable * checkpoint_bytes + weights_only * trained_bytes + frozen_and_averaged_bytes,
        "tokens": tokens,
        "passes": tokens / corpus_tokens if corpus_tokens else None,
        "is_prepared": workload.manifest is not None and not pairs,
        "pairs": pairs,
        "exports": {name: obstacle(name, config.task, config.data.vocab_type, workload.spec) for name in FORMATS},
    }


def _most_checkpoints(config: Config) -> tuple[int, int]:
    """Return the most checkpoints on disk at once: those with the optimizer's state, and those with only weights."""
    train = config.train
    resumable = RESUMABLE + 1  # one is written before the oldest is removed
    if train.rollbacks:
        resumable += 2
    if train.keep_optimizer_every:
        resumable += train.steps // train.keep_optimizer_every
    best = config.average.best or 1
    weights_only = max(train.keep_checkpoints, config.average.last) + best
    if not train.checkpoint_minutes:
        saves = train.steps // train.checkpoint_every + 1 if train.checkpoint_every else 1
        weights_only = min(weights_only, saves + best)
    return resumable, weights_only


def describe_forecast(figures: dict[str, Any], minutes: float | None = None) -> str:
    """Return the result of `forecast` as lines of text for the user. `minutes` are those of a run not yet timed."""
    passes = "the passes over the corpus are known once it is prepared"
    if figures["passes"]:
        passes = f"{figures['passes']:,.1f} passes over the corpus"
        if not figures["is_prepared"]:
            basis = "the given count of pairs" if figures["pairs"] else "the size of its files"
            passes = f"roughly {passes}, by {basis}"
    length = f"It trains on up to {figures['tokens']:,} tokens a side: {passes}."
    lines = [
        f"A checkpoint takes {as_size(figures['checkpoint_bytes'])}, "
        f"and the run at most {as_size(figures['disk_bytes'])}.",
        f"It trains for as long as train.minutes={minutes:g} allows." if minutes else length,
    ]
    formats = [name for name, reason in figures["exports"].items() if not reason]
    if formats:
        lines.append(f"It will export to {' and '.join(formats)}.")
    lines += [f"It will not export to {name}: {reason}." for name, reason in figures["exports"].items() if reason]
    return "\n".join(lines)


def announce_forecast(config: Config, runs: int = 1) -> None:
    """Log a run's forecast, and warn if the disk may have no room for the checkpoints of this many such runs."""
    with suppress(UserError):  # a corpus that another model is yet to translate has no size
        config = with_estimated_steps(config)
    figures = forecast(config)
    log.info("%s", describe_forecast(figures, config.minutes_to_time))
    place = next(folder for folder in (config.run_dir, *config.run_dir.parents) if folder.exists())
    used = sum(path.stat().st_size for path in config.run_dir.glob("checkpoints/step-*/*"))
    needed = runs * (figures["disk_bytes"] - used)
    free = shutil.disk_usage(place).free
    if needed > free:
        log.warning("Checkpoints may take %s more, and %s has %s free", as_size(needed), place, as_size(free))


def _rough_tokens(config: Config, pieces: int) -> float | None:
    """Estimate the training corpora's tokens on one side from their files' sizes, or return None if any is absent.

    Nothing is downloaded or read through for this.
    """
    if not config.data.train:
        return None
    paths = []
    for corpus in training_corpora(config.resolved_data):
        for file in corpus.entry.files:
            pattern = cache_folder() / file.name if isinstance(file, Download) else file
            matches = find_inputs(pattern)
            if not matches:
                return None
            paths += [match.path for match in matches]
    return unpacked_bytes(paths) / bytes_a_token(pieces) / (2 if config.task.cls.target_is_text else 1)
