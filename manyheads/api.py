"""The commands as Python functions.

`config` is a YAML file, the name of a shipped config, or a dict of what such a file holds. An override is a key
and its value, as in `seed=2` or `**{"train.steps": 100}`; or some keys of a section, as in `train={"steps": 100}`.
A class may stand wherever a config takes `package.module:Name`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_config import load_run_config
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.config.loading import Overrides, Source
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.fitting.fitter import Fitter
from manyheads.inference.exported import stored_model
from manyheads.inference.layout import InferenceLayout
from manyheads.inference.translator import Predictor, Translator
from manyheads.launcher.fresh_process import in_fresh_process
from manyheads.ranks.job import LocalJob
from manyheads.training.metrics_file import METRICS_FILE, read_metrics
from manyheads.workflow import evaluation, stages, whole_run


@dataclass(frozen=True)
class Run:
    """What `train` or `run` has left in a run folder."""

    folder: Path
    step: int  # the last that was trained
    model: Path  # after `run` the average, and after `train` the newest weights
    scores: dict[str, dict]  # by test set, as in scores.json; `train` gives none
    metrics: list[dict] = field(repr=False)  # one for each logged step, as in metrics.jsonl


def train(config: Source, change: bool = False, **overrides: Any) -> Run:
    """Prepare the data and train, or resume. `change` is as `--change`."""
    loaded = _run_config(config, change, overrides)
    in_fresh_process(partial(stages.train, loaded))
    return _run(loaded, ModelFolder.find(loaded.run_dir).path, {})


def run(config: Source, change: bool = False, **overrides: Any) -> Run:
    """Prepare, train, average and evaluate, skipping what is done."""
    loaded = _run_config(config, change, overrides)
    outcome = in_fresh_process(partial(whole_run.run, loaded))
    return _run(loaded, outcome.model, outcome.scores)


def evaluate(
    run: Run | str | Path,
    tensor: int = 1,
    pipeline: int = 1,
    copies: int | None = None,
    precision: str = "auto",
    config: Source | None = None,
    **overrides: Any,
) -> dict[str, dict]:
    """Return the scores on each test set of a run, or of `config`.

    `run` may also be a checkpoint or any model folder. `copies` of the model share the text, as with `--data`.
    """
    if not all(isinstance(count, int) and count > 0 for count in (tensor, pipeline, 1 if copies is None else copies)):
        raise UserError("tensor, pipeline and copies must be whole numbers from 1")
    path = (run.folder if isinstance(run, Run) else Path(run)).absolute()
    loaded = _read(partial(evaluation.config_for, path, config), overrides)
    return in_fresh_process(partial(_scores, loaded, path, InferenceLayout(tensor, pipeline, copies, precision)))


def load(
    model: Run | str | Path | Sequence[Run | str | Path],
    device: str | torch.device | None = None,
    precision: str = "auto",
    **settings: Any,
) -> Translator | Predictor:
    """Return a `Translator` for a translation model, and a `Predictor` for any other. Several make an ensemble.

    A model may also be the folder of an export to CTranslate2.
    """
    given = [model] if isinstance(model, Run | str | Path) else model
    paths = [each.model if isinstance(each, Run) else each for each in given]
    translates = paths and stored_model(Path(paths[0])).card.task.cls.command == "translate"
    return (Translator if translates else Predictor)(paths, device, precision, **settings)


def _run_config(config: Source, change: bool, overrides: Mapping[str, Any]) -> Config:
    """Load the config to train. Any defaults are fitted in a fresh process, since that asks after the devices."""
    return _read(partial(load_run_config, config, change=change, fitter=Fitter(in_job=in_fresh_process)), overrides)


def _read(read: Callable[[Overrides], Config], overrides: Mapping[str, Any]) -> Config:
    """Read a config with these overrides, and undo what importing its modules has added to `sys.path`."""
    path = list(sys.path)
    try:
        return read(list(_by_key(overrides)))
    finally:
        sys.path[:] = path


def _by_key(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the overrides by dotted key. A section's keys replace the config's one by one, as in a file."""
    for key, value in overrides.items():
        if isinstance(value, Mapping) and "." not in key and key != "task":
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


def _run(config: Config, model: Path, scores: dict[str, dict]) -> Run:
    """Return the description of a run whose stages have ended."""
    folder = RunFolder(config.run_dir)
    return Run(folder.path, folder.steps()[-1], model, scores, read_metrics(folder / METRICS_FILE))


def _scores(config: Config, path: Path, layout: InferenceLayout, job: LocalJob) -> dict[str, dict]:
    """Evaluate the model at `path`, and return its scores by test set."""
    return evaluation.evaluate(config, layout, job, path=path)[1]
