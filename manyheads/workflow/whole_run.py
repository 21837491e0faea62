"""`manyheads run`: every stage in turn, and a summary of the result."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

from manyheads.checkpoint.average import average
from manyheads.checkpoint.change_requests import LIVE_TRAIN_KEYS
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder
from manyheads.checkpoint.test_sets import read_test_sets
from manyheads.config.corpora import Synthetic
from manyheads.config.schema import Config
from manyheads.data.corpora.text import read_lines
from manyheads.data.manifest import MANIFEST_FILE
from manyheads.data.prepare.data_folder import check_inputs
from manyheads.data.task_data import task_of
from manyheads.fitting.fitter import Fitter
from manyheads.fitting.machine import machine_at_hand
from manyheads.inference.layout import InferenceLayout
from manyheads.ranks.job import LocalJob
from manyheads.ranks.layout import decoding_layout
from manyheads.workflow import stages
from manyheads.workflow.evaluation import Evaluation, describe_test_sets, evaluate
from manyheads.workflow.model_work import configs_needed, do_pending

log = logging.getLogger(__name__)

_SAMPLES = 3
_SYNTHETIC_NOTE = (
    "This corpus is synthetic, made from a small grammar: its score says that the trainer works, not how well it "
    "translates.\nNext, train on real text: manyheads run multi30k"
)


class Outcome(NamedTuple):
    """What a whole run gives: its model's folder, its scores by test set, and a summary for the user."""

    model: Path
    scores: dict[str, dict]
    summary: str


def run(config: Config, job: LocalJob) -> Outcome:
    """Prepare, train, average and evaluate. The runs whose models this one's data needs come first."""
    fitter = Fitter(lambda other, _: machine_at_hand(other, job.ranks))  # for the one process that calls it
    if needed := job.once(partial(configs_needed, config, fitter)):
        job.once(partial(_check_before_other_runs, config))
    for other in needed:
        log.info("%s needs the model of %s, which comes first", config.run_dir, other.run_dir)
        log.info("%s", _run(other, job, is_last=False).summary)
    return _run(config, job, is_last=True)


def _check_before_other_runs(config: Config) -> None:
    """Check a run's config and input files, so that a fault in them need not wait for the runs before it."""
    stages.check_run(config)
    if not (config.data_dir / MANIFEST_FILE).exists():
        check_inputs(config.resolved_data, config.data_dir)


def _run(config: Config, job: LocalJob, is_last: bool) -> Outcome:
    """Take one config through every stage. Unless it `is_last`, it decodes on ranks apart from this process."""
    do_pending(config, job)
    config = stages.with_planned_layout(config, job)
    if (config.data_dir / MANIFEST_FILE).exists():  # else `prepare` does it
        job.once(partial(read_test_sets, config))
    ranks = stages.train(config, job).ranks
    config = job.once(partial(_as_trained, config))
    model = average(config, workers=job)
    summary = [f"The model is in {model.path}"]
    scores: dict[str, dict] = {}
    if config.data.test or config.data.valid:
        layout = InferenceLayout(*decoding_layout(config, ranks)[:3], is_apart=not is_last)
        evaluation, scores = evaluate(config, layout, job, redo=False)
        summary = [job.once(partial(_samples, evaluation)), describe_test_sets(scores, config), *summary]
    if any(isinstance(corpus, Synthetic) for corpus in config.data.train):
        summary.append(_SYNTHETIC_NOTE)
    return Outcome(model.path, scores, "\n\n".join(filter(None, summary)))


def _as_trained(config: Config) -> Config:
    """Return the config with the length that its epochs came to, and with any changes that were made as it trained."""
    recorded = RunFolder(config.run_dir).read_config(WITHOUT_WATCHERS)
    train = config.train.model_copy(update={key: getattr(recorded.train, key) for key in LIVE_TRAIN_KEYS})
    return config.model_copy(update={"train": train, "phases": recorded.phases})


def _samples(evaluation: Evaluation) -> str:
    """Return the first few saved answers of the first test set, as text for the user."""
    name, test_set = next(iter(evaluation.test_sets.items()))
    answers = list(read_lines(evaluation.answers_file(name).path))
    return task_of(evaluation.config.resolved_data).describe_samples(test_set.rows, answers[:_SAMPLES])
