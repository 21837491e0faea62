"""Test sets, answered by a run's model or by any other, and scored."""

import logging
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from manyheads.checkpoint.fine_tuning import config_for_model
from manyheads.checkpoint.model_folder import DecodingRequest, ModelFolder
from manyheads.checkpoint.replacing import corpus_files, refuse_to_replace
from manyheads.checkpoint.run_folder import SCORES_FILE, RunFolder, answers_folder
from manyheads.checkpoint.scores_file import ScoresFile
from manyheads.checkpoint.test_sets import keep_test_sets, read_test_sets
from manyheads.config.loading import Overrides, Source
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import evaluation_corpora, validation_corpora
from manyheads.data.manifest import VALID_FILE, HeldOut
from manyheads.derived import DerivedFile
from manyheads.errors import Failure, UserError
from manyheads.files import sha256_of_json
from manyheads.inference.layout import InferenceLayout
from manyheads.lease import Lease
from manyheads.metrics.base import describe_scores
from manyheads.parallel.grid import Grid
from manyheads.ranks.job import LocalJob
from manyheads.tasks.base import Scored
from manyheads.tasks.trained import load_trained
from manyheads.training.trackers import Trackers, check_trackers
from manyheads.wording import plural
from manyheads.workflow.overlap import rows_trained_on
from manyheads.workflow.settings import check_languages_are_known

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
        data, model = config.resolved_data, ModelFolder.find(path)
        model.card.check_task(config.task, model.path)
        for corpus in evaluation_corpora(data).values():
            model.check_prefix(" ".join(corpus.tags), f"{corpus.key}: the tag")
        if not model.card.steps:  # a trained one has shown what it takes its languages for
            check_languages_are_known(evaluation_corpora(data).values(), model)
        test_sets = read_test_sets(config, model.card.labels)
        if not test_sets and data.valid and (config.data_dir / VALID_FILE).exists():
            test_sets = _named(HeldOut.read(config.data_dir / VALID_FILE))
        if not test_sets and data.validation_sets:
            test_sets = _named(HeldOut.joined([each.held_out(model.card.labels) for each in validation_corpora(data)]))
        if not test_sets:
            raise UserError("there is nothing to evaluate on: add a corpus, such as data.test.NAME.path=FILE")
        evaluation = cls(config, model, test_sets, precision, folder)
        if folder:
            evaluation._check_may_write(folder)
        return evaluation

    def _check_may_write(self, folder: Path) -> None:
        """Refuse to replace a corpus, or any file that `evaluate` did not write."""
        scores = ScoresFile.of(folder)
        listed = scores.entries()  # up to format 2, no record showed that it wrote them
        is_runs = RunFolder(folder).is_ours  # which has claimed these names
        foreign: list[DerivedFile] = [] if scores.is_ours or listed or is_runs else [scores]
        for name in self.test_sets:
            answers = self.answers_file(name)
            refuse_to_replace(answers.path, corpus_files(self.config))
            if not (answers.is_ours or name in listed or (is_runs and not scores.is_ours)):
                foreign.append(answers)
        for file in foreign:
            if file.path.exists():
                raise UserError(f"{file.path} is not from manyheads and would be replaced. Move it, or set --output")

    def answers_file(self, name: str) -> DerivedFile:
        """It is empty for a task that is scored by likelihood."""
        assert self.folder
        return DerivedFile(self.folder / answers_folder(self.config) / f"{name}.txt")

    def saved_scores(self) -> dict[str, dict] | None:
        """Return those in the run folder, if they are whole and from these weights, sentences and settings."""
        file = ScoresFile.of(self.config.run_dir)
        saved = file.scores_of(self.model) if file.is_ours else {}
        for name in self.test_sets:
            made_from = {"inputs": self._inputs(name)}
            if (
                saved.get(name, {}).get("inputs") != made_from["inputs"]
                or self.answers_file(name).made_from() != made_from
            ):
                return None
        return {name: saved[name] for name in self.test_sets}

    def record(self, results: dict[str, Scored]) -> dict[str, dict]:
        """Save each test set's answers and scores, if there is a folder for them."""
        scores = {
            name: {
                **found,
                "trained_on": self._rows_trained_on(name),
                "steps": self.model.card.steps,
                "trained_to": self.model.card.trained_to,
                "decode": self.config.decode.model_dump(),
                "inputs": self._inputs(name),
            }
            for name, (_, found) in results.items()
        }
        if not self.folder:
            return scores
        self.folder.mkdir(parents=True, exist_ok=True)
        with Lease(self.folder / ".scores.lease", wait=True):
            for name, (lines, _) in results.items():
                self.answers_file(name).write_text(
                    "".join(f"{line}\n" for line in lines), {"inputs": self._inputs(name)}
                )
            ScoresFile.of(self.folder).add(scores, self.model)
        return scores

    def _rows_trained_on(self, name: str) -> int | None:
        """It is not known of a model without its run's data, and a validation set is no test."""
        corpus = evaluation_corpora(self.config.resolved_data).get(name)
        if not (corpus and RunFolder(self.config.run_dir).is_ours):
            return None
        try:
            return rows_trained_on(self.test_sets[name], corpus.prefix, self.config)
        except (Failure, OSError) as error:  # the scores must not be lost for this
            log.warning("Whether %s was trained on is not known: %s", corpus.key, error)
            return None

    def _inputs(self, name: str) -> str:
        return sha256_of_json(
            [
                self.model.fingerprint,
                self.model.card.trained_to,
                self.test_sets[name].fingerprint,
                self.test_sets[name].languages,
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
    spread: InferenceLayout,
    job: LocalJob,
    redo: bool = True,
    path: Path | None = None,
    output: Path | None = None,
) -> tuple[Evaluation, dict[str, dict]]:
    """The run's own scores are saved in its folder and tracked. Those of another `path` go to `output`, if anywhere."""
    is_runs = output is None and (path is None or job.once(lambda: _is_run_of(path, config)))
    folder = config.run_dir if is_runs else output
    evaluation = job.once(partial(Evaluation.of, config, spread.precision, path or config.run_dir, folder))
    if redo or not (scores := job.once(evaluation.saved_scores)):
        log.info("Scoring %s with %s", ", ".join(evaluation.test_sets), evaluation.model.path)
        results = spread.run(partial(_score, evaluation), [evaluation.model], job)
        scores = job.once(partial(evaluation.record, results))
        if is_runs:
            job.once(partial(keep_test_sets, config))
            job.once(partial(_track, config, scores, evaluation.model.card.trained_to))
    return evaluation, scores


def _is_run_of(path: Path, config: Config) -> bool:
    return path.absolute() == config.run_dir and RunFolder(path).config_file.exists()


def _score(evaluation: Evaluation, grid: Grid) -> dict[str, Scored]:
    config = evaluation.config
    task, model = load_trained([evaluation.model], grid, evaluation.precision, config.resolved_data)
    request = DecodingRequest(config.decode, config.data.prefix, config.data.languages)
    model = model.dividing(request.prefix, evaluation.model.longest_part(request))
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
    def describe(name: str, entry: dict) -> str:
        size = plural(entry["sentences"], config.task.cls.nouns.row)
        seen = f", of which {entry['trained_on']:,} were trained on" if entry.get("trained_on") else ""
        return f"{name} ({size}{seen})\n{describe_scores(entry, config.scores)}"

    return "\n\n".join(describe(name, entry) for name, entry in scores.items())
