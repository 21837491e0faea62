"""`manyheads run`: every stage in turn, and a summary of the result."""

from functools import partial
from typing import Any

from manyheads.checkpoint.average import average
from manyheads.config.corpora import Synthetic
from manyheads.config.schema import Config
from manyheads.data.corpora.text import read_lines
from manyheads.data.manifest import MANIFEST_FILE
from manyheads.data.prepare.data_folder import check_test_sets
from manyheads.evaluation.evaluate import Evaluation, describe_samples
from manyheads.launcher import stages
from manyheads.launcher.job import LocalJob
from manyheads.launcher.layout import decoding_layout
from manyheads.metrics.bleu import describe

_SAMPLES = 3
_SYNTHETIC_NOTE = (
    "This corpus is synthetic, made from a small grammar: its score says that the trainer works, not how well it "
    "translates.\nNext, train on real text: manyheads run multi30k"
)


def run(config: Config, job: LocalJob) -> str:
    if (config.data_dir / MANIFEST_FILE).exists():  # else `prepare` does it
        job.once(partial(check_test_sets, config.data, config.data_dir))
    ranks = stages.train(config, job).ranks
    model = job.once(partial(average, config, redo=False))
    summary = [f"The model is in {model.path}"]
    if config.data.test or config.data.valid:
        from manyheads.launcher.translating import Spread, evaluate

        evaluation, scores = evaluate(config, Spread(*decoding_layout(config, ranks)), job, redo=False)
        summary = [job.once(partial(_samples, evaluation)), describe_scores(scores, config.task), *summary]
    if any(isinstance(corpus, Synthetic) for corpus in config.data.train):
        summary.append(_SYNTHETIC_NOTE)
    return "\n\n".join(filter(None, summary))


def describe_scores(scores: dict[str, Any], task: str) -> str:
    unit = "document" if task == "language_modeling" else "sentence"
    return "\n\n".join(
        f"{name} ({entry['sentences']} {unit}{'s' * (entry['sentences'] > 1)})\n{describe(entry, task)}"
        for name, entry in scores.items()
    )


def _samples(evaluation: Evaluation) -> str:
    name, test_set = next(iter(evaluation.test_sets.items()))
    answers = list(read_lines(evaluation.answers_file(name)))
    return describe_samples(evaluation.config.task, test_set.rows, answers[:_SAMPLES])
