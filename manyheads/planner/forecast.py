"""What a run will take and give on any layout: the disk, the passes over its corpus, and the formats to export to."""

import logging
import shutil
from pathlib import Path
from typing import Any

from manyheads.checkpoint.retention import RESUMABLE
from manyheads.config.corpora import Download
from manyheads.config.schema import Config
from manyheads.data.corpora.inputs import COMPRESSORS, Input, find_inputs
from manyheads.files import cache_folder
from manyheads.interop.formats import FORMATS, obstacle
from manyheads.planner.workload import Workload

log = logging.getLogger(__name__)

_BYTES_A_TOKEN, _COMPRESSION = 4.5, 3  # of news text


def forecast(config: Config) -> dict[str, Any]:
    work, train = Workload.of(config, None), config.train
    weights = 4 * work.model.parameter_count()
    learnt = round(weights * work.trained_share)  # the others are written once
    whole = learnt + round(work.optimizer_bytes * work.model.parameter_count())
    resumable = RESUMABLE + 1 + (2 if train.rollbacks else 0)  # one is written before the oldest is removed
    resumable += train.steps // train.keep_optimizer_every if train.keep_optimizer_every else 0
    older = max(train.keep_checkpoints, config.average.last) + (config.average.best or 1)
    saves = train.steps // train.checkpoint_every + 1 if train.checkpoint_every else 1
    if not train.checkpoint_minutes:
        older = min(older, saves + (config.average.best or 1))
    corpus = sum(work.manifest.per_epoch) * work.manifest.mean_length if work.manifest else _rough_tokens(config)
    return {
        "checkpoint_bytes": whole,
        "disk_bytes": resumable * whole + older * learnt + 2 * weights - learnt,  # with the averaged model
        "tokens": train.steps * train.batch_tokens,
        "passes": train.steps * train.batch_tokens / corpus if corpus else None,
        "is_prepared": work.manifest is not None,
        "exports": {name: obstacle(name, config.task, config.data.vocab_type, work.spec) for name in FORMATS},
    }


def describe_forecast(found: dict[str, Any]) -> str:
    passes = "the passes over the corpus are known once it is prepared"
    if found["passes"]:
        passes = f"{found['passes']:,.1f} passes over the corpus"
        passes = passes if found["is_prepared"] else f"roughly {passes}, by the size of its files"
    formats = [name for name, reason in found["exports"].items() if not reason]
    return "\n".join(
        [
            f"A checkpoint takes {_size(found['checkpoint_bytes'])}, and the run at most {_size(found['disk_bytes'])}.",
            f"It trains on up to {found['tokens']:,} tokens a side: {passes}.",
            *([f"It will export to {' and '.join(formats)}."] if formats else []),
            *(f"It will not export to {name}: {reason}." for name, reason in found["exports"].items() if reason),
        ]
    )


def announce_forecast(config: Config, runs: int = 1) -> None:
    log.info("%s", describe_forecast(found := forecast(config)))
    place = next(folder for folder in (config.run_dir, *config.run_dir.parents) if folder.exists())
    used = sum(path.stat().st_size for path in config.run_dir.glob("checkpoints/step-*/*"))
    if (needed := runs * (found["disk_bytes"] - used)) > (free := shutil.disk_usage(place).free):
        log.warning("Checkpoints may take %s more, and %s has %s free", _size(needed), place, _size(free))


def _rough_tokens(config: Config) -> float | None:
    """On a side. Nothing is downloaded or read through for this."""
    if not config.data.train:
        return None
    from manyheads.data.corpora.corpus import training_corpora  # it brings an HTTP library, which is slow to import

    files: set[Input] = set()
    for corpus in training_corpora(config.resolved_data):
        for file in corpus.entry.files:
            pattern = cache_folder() / file.name if isinstance(file, Download) else file
            if not (found := find_inputs(pattern)):
                return None
            files.update(Input(each.path) for each in found)
    size = sum(file.path.stat().st_size * (_COMPRESSION if _is_compressed(file.path) else 1) for file in files)
    return size / _BYTES_A_TOKEN / (2 if config.task.cls.target_is_text else 1)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (*COMPRESSORS, ".zip", ".tgz", ".parquet")


def _size(count: float) -> str:
    power = min((len(str(int(count))) - 1) // 3, 5)
    return f"{count / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"
