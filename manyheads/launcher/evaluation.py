"""Test sets, answered by a run's model or by any other, and scored."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from manyheads.checkpoint.fine_tuning import config_for_model
from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_folder import SCORES_FILE, RunFolder
from manyheads.config.loading import Overrides, Source
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import evaluation_corpora, validation_corpora
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.errors import UserError
from manyheads.files import sha256_of_json, write_text
from manyheads.launcher.job import LocalJob
from manyheads.launcher.spread import Spread
from manyheads.metrics.base import describe_scores
from manyheads.parallel.grid import Grid
from manyheads.tasks.base import Scored
from manyheads.tasks.trained import load_trained
from manyheads.training.trackers import Trackers, check_trackers
from manyheads.wording import plural

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    config: Config
    model: ModelFolder
    test_sets: dict[str, HeldOut]
    precision: str
    folder: Path | None  # for the answers and the scores

    @classmethod
    def of(cls, config: Config, precision: str, path: Path, folder: Path | None) -> "Evaluation":
        """Of the test sets, or of the validation set if there are none."""
        data, model = config.data, ModelFolder.find(path)
        model.card.check_task(config.task, model.path)
        for corpus in evaluation_corpora(data).values():
            model.check_prefix(" ".join(corpus.tags), f"{corpus.key}: the tag")
        test_sets = {name: corpus.held_out(model.card.labels) for name, corpus in evaluation_corpora(data).items()}
        if data.clean.overlap and (config.data_dir / MANIFEST_FILE).exists():
            kept_apart = Manifest.of(config.data_dir).kept_apart
            for name in [name for name, entry in test_sets.items() if entry.fingerprint not in kept_apart]:
                log.warning("data.test.%s came after the data was prepared, so training may have seen it", name)
        if not test_sets and data.valid and (config.data_dir / VALID_FILE).exists():
            test_sets = _named(HeldOut.read(config.data_dir / VALID_FILE))
        if not test_sets and data.validation_sets:
            test_sets = _named(HeldOut.joined([each.held_out(model.card.labels) for each in validation_corpora(data)]))
        if not test_sets:
            raise UserError("there is nothing to evaluate on: add a corpus, such as data.test.NAME.path=FILE")
        return cls(config, model, test_sets, precision, folder)

    def answers_file(self, name: str) -> Path:
        """It is empty for a task that is scored by likelihood."""
        assert self.folder
        kind = "translations" if self.config.task.cls.command == "translate" else "predictions"
        return self.folder / kind / f"{name}.txt"

    def saved_scores(self) -> dict[str, dict] | None:
        """Those in the run folder, if they are from these weights, sentences and settings."""
        saved = RunFolder(self.config.run_dir).read_scores()
        is_current = all(
            saved.get(name, {}).get("inputs") == self._inputs(name) and self.answers_file(name).exists()
            for name in self.test_sets
        )
        return {name: saved[name] for name in self.test_sets} if is_current else None

    def record(self, results: dict[str, Scored]) -> dict[str, dict]:
        """Save each test set's answers and scores, if there is a folder for them."""
        scores = {}
        for name, (lines, found) in results.items():
            if self.folder:
                self.answers_file(name).parent.mkdir(parents=True, exist_ok=True)
                write_text(self.answers_file(name), "".join(f"{line}\n" for line in lines))
            scores[name] = {
                **found,
                "steps": self.model.card.steps,
                "trained_to": self.model.card.trained_to,
                "decode": self.config.decode.model_dump(),
                "inputs": self._inputs(name),
            }
        if self.folder:
            write_text(self.folder / SCORES_FILE, json.dumps(scores, indent=1) + "\n")
        return scores

    def _inputs(self, name: str) -> str:
        return sha256_of_json(
            [
                self.model.weights.index.files,
                self.model.card.trained_to,
                self.test_sets[name].fingerprint,
                self.config.score.model_dump(mode="json"),
                self.config.decode.model_dump(),
                self.precision,
            ]
        )


def _named(valid: HeldOut) -> dict[str, HeldOut]:
    return {f"valid-{name}" if name else "valid": each for name, each in valid.by_name().items()}


def config_for(path: Path, source: Source | None, overrides: Overrides) -> Config:
    """That of the run which `path` is or lies in. Otherwise, the data and the settings of `source` for that model."""
    path = path.absolute()
    run = next((each for each in map(RunFolder, (path, path.parent, path.parent.parent)) if _holds(each, path)), None)
    return run.read_config(overrides) if run and source is None else config_for_model(path, source or {}, overrides)


def _holds(run: RunFolder, path: Path) -> bool:
    return run.config_file.exists() and (path in (run.path, run / "model") or path.parent == run / "checkpoints")


def evaluate(
    config: Config,
    spread: Spread,
    job: LocalJob,
    redo: bool = True,
    path: Path | None = None,
    output: Path | None = None,
) -> tuple[Evaluation, dict[str, dict]]:
    """The run's own scores are saved in its folder and tracked. Those of another `path` go to `output`, if anywhere."""
    is_runs = output is None and (path is None or job.once(lambda: _is_run_of(path, config)))
    folder = config.run_dir if is_runs else output
    if spread.precision == "auto" and config.train.precision == "fp32":  # a run that asks for it is scored in it too
        spread = replace(spread, precision="fp32")
    evaluation = job.once(partial(Evaluation.of, config, spread.precision, path or config.run_dir, folder))
    if redo or not (scores := job.once(evaluation.saved_scores)):
        log.info("Scoring %s with %s", ", ".join(evaluation.test_sets), evaluation.model.path)
        results = spread.run(partial(_score, evaluation), [evaluation.model], job)
        scores = job.once(partial(evaluation.record, results))
        if is_runs:
            job.once(partial(_track, config, scores, evaluation.model.card.trained_to))
    return evaluation, scores


def _is_run_of(path: Path, config: Config) -> bool:
    return path.absolute() == config.run_dir and RunFolder(path).config_file.exists()


def _score(evaluation: Evaluation, grid: Grid) -> dict[str, Scored]:
    config = evaluation.config
    task, model = load_trained([evaluation.model], grid, evaluation.precision, config.data)
    return {name: task.score(model, rows, config.decode, config.score) for name, rows in evaluation.test_sets.items()}


def _track(config: Config, scores: dict[str, dict], step: int) -> None:
    tags = {f"test/{name}/{key}": entry[key] for name, entry in scores.items() for key in entry.keys() & config.scores}
    try:
        check_trackers(config)
        with closing(Trackers(config)) as trackers:
            trackers.log(tags, step)
    except UserError as error:
        log.warning("The scores are in %s only: %s", SCORES_FILE, error)


def describe_test_sets(scores: dict[str, dict], config: Config) -> str:
    return "\n\n".join(
        f"{name} ({plural(entry['sentences'], config.task.cls.nouns[0])})\n{describe_scores(entry, config.scores)}"
        for name, entry in scores.items()
    )
