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
from manyheads.checkpoint.test_sets import keep_test_sets, sets_to_score
from manyheads.config.loading import Overrides, Source
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import evaluation_corpora
from manyheads.data.manifest import HeldOut
from manyheads.derived import DerivedFile
from manyheads.errors import Failure, UserError
from manyheads.files import sha256_of_json
from manyheads.inference.layout import InferenceLayout
from manyheads.inference.streaming import escaped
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
    """One model and the test sets to score it on, with the place where the results are kept."""

    config: Config
    model: ModelFolder
    test_sets: dict[str, HeldOut]
    precision: str
    folder: Path | None  # for the answers and the scores

    @classmethod
    def of(cls, config: Config, precision: str, path: Path, folder: Path | None) -> "Evaluation":
        """Find the model at `path`, read the test sets, and check that they go together and may be written.

        The validation sets serve if there are no test sets.
        """
        data = config.resolved_data
        model = ModelFolder.find(path)
        model.card.check_task(config.task, model.path)
        for corpus in evaluation_corpora(data).values():
            model.check_prefix(" ".join(corpus.tags), f"{corpus.key}: the tag")
        if not model.card.steps:  # a trained one has shown what it takes its languages for
            check_languages_are_known(evaluation_corpora(data).values(), model)
        test_sets = sets_to_score(config, model.card.labels)
        evaluation = cls(config, model, test_sets, precision, folder)
        if folder:
            evaluation._check_may_write(folder)
        return evaluation

    def _check_may_write(self, folder: Path) -> None:
        """Refuse to replace a corpus, or any file that `evaluate` did not write."""
        scores = ScoresFile.of(folder)
        listed = scores.entries()  # up to format 2, no record showed that it wrote them
        is_run_folder = RunFolder(folder).is_ours  # which has claimed these names
        foreign: list[DerivedFile] = [] if scores.is_ours or listed or is_run_folder else [scores]
        for name in self.test_sets:
            answers = self.answers_file(name)
            refuse_to_replace(answers.path, corpus_files(self.config))
            if not (answers.is_ours or name in listed or (is_run_folder and not scores.is_ours)):
                foreign.append(answers)
        for file in foreign:
            if file.path.exists():
                raise UserError(f"{file.path} is not from manyheads and would be replaced. Move it, or set --output")

    def answers_file(self, name: str) -> DerivedFile:
        """Return the file for a test set's answers. It is empty for a task that is scored by likelihood."""
        assert self.folder
        return DerivedFile(self.folder / answers_folder(self.config.task) / f"{name}.txt")

    def saved_scores(self) -> dict[str, dict] | None:
        """Return the run folder's scores, or None unless they are whole and from these weights, sets and settings."""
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
        """Return each test set's entry for `scores.json`. If there is a folder, save those and the answers in it."""
        scores = {
            name: {
                **measured,
                "trained_on": self._rows_trained_on(name),
                "steps": self.model.card.steps,
                "trained_to": self.model.card.trained_to,
                "decode": self.config.decode.model_dump(),
                "inputs": self._inputs(name),
            }
            for name, (_, measured) in results.items()
        }
        if not self.folder:
            return scores
        self.folder.mkdir(parents=True, exist_ok=True)
        with Lease(self.folder / ".scores.lease", wait=True):
            for name, (lines, _) in results.items():
                lines = list(map(escaped, lines)) if self.config.task.cls.keeps_spacing else lines
                self.answers_file(name).write_text(
                    "".join(f"{line}\n" for line in lines), {"inputs": self._inputs(name)}
                )
            ScoresFile.of(self.folder).add(scores, self.model)
        return scores

    def _rows_trained_on(self, name: str) -> int | None:
        """Count the rows of a test set that the training data has, or return None if that is not known.

        It is not known of a model without its run's data, and a validation set is no test.
        """
        corpus = evaluation_corpora(self.config.resolved_data).get(name)
        if not (corpus and RunFolder(self.config.run_dir).is_ours):
            return None
        try:
            return rows_trained_on(self.test_sets[name], corpus.prefix, self.config)
        except (Failure, OSError) as error:  # the scores must not be lost for this
            log.warning("Whether %s was trained on is not known: %s", corpus.key, error)
            return None

    def _inputs(self, name: str) -> str:
        """Return a hash of all that a test set's scores depend on: the model, the sentences and the settings."""
        return sha256_of_json(
            [
                self.model.fingerprint,
                self.model.card.trained_to,
                self.test_sets[name].fingerprint,
                self.test_sets[name].languages,
                self.config.score.model_dump(mode="json"),
                self.config.decode.model_dump(),
                self.precision,
                *([self.config.data.prompt, self.config.data.chat] if self.config.data.prompt else []),
            ]
        )


def config_for(path: Path, source: Source | None, overrides: Overrides) -> Config:
    """Return the config with which to evaluate the model at `path`.

    Without a `source`, it is that of the run which `path` is or lies in, if there is one. Otherwise it has the data and
    the settings of `source`, for that model.
    """
    path = path.absolute()
    candidates = map(RunFolder, (path, path.parent, path.parent.parent))
    run = next((candidate for candidate in candidates if _holds(candidate, path)), None)
    if run and source is None:
        return run.read_config(overrides)
    return config_for_model(path, source or {}, overrides)


def _holds(run: RunFolder, path: Path) -> bool:
    """Return whether `run` has a config, and `path` is that run, its model or one of its checkpoints."""
    return run.config_file.exists() and (path in (run.path, run / "model") or path.parent == run / "checkpoints")


def evaluate(
    config: Config,
    layout: InferenceLayout,
    job: LocalJob,
    redo: bool = True,
    path: Path | None = None,
    output: Path | None = None,
) -> tuple[Evaluation, dict[str, dict]]:
    """Score a model on the config's test sets, and return the evaluation and the scores by test set.

    The run's own scores are saved in its folder and tracked. Those of another `path` go to `output`, if anywhere.
    Without `redo`, saved scores serve if they are still current.
    """
    is_runs_own = output is None and (path is None or job.once(lambda: _is_run_of(path, config.run_dir)))
    folder = config.run_dir if is_runs_own else output
    evaluation = job.once(partial(Evaluation.of, config, layout.precision, path or config.run_dir, folder))
    scores = None if redo else job.once(evaluation.saved_scores)
    if not scores:
        log.info("Scoring %s with %s", ", ".join(evaluation.test_sets), evaluation.model.path)
        results = layout.run(partial(_score, evaluation), [evaluation.model], job)
        scores = job.once(partial(evaluation.record, results))
        if is_runs_own:
            job.once(partial(keep_test_sets, config))
            job.once(partial(_track, config, scores, evaluation.model.card.trained_to))
    return evaluation, scores


def _is_run_of(path: Path, run_dir: Path) -> bool:
    """Return whether `path` is `run_dir` itself, and holds a run's config."""
    return path.absolute() == run_dir and RunFolder(path).config_file.exists()


def _score(evaluation: Evaluation, grid: Grid) -> dict[str, Scored]:
    """Load the model on these ranks, and return its answers and scores for each test set."""
    config = evaluation.config
    task, model = load_trained([evaluation.model], grid, evaluation.precision, config.resolved_data)
    request = DecodingRequest(config.decode, config.data.prefix, config.data.languages)
    model = model.dividing(request.prefix, evaluation.model.longest_part(request))
    return {name: task.score(model, rows, config.decode, config.score) for name, rows in evaluation.test_sets.items()}


def _track(config: Config, scores: dict[str, dict], step: int) -> None:
    """Send the test scores to the run's trackers, or warn if those cannot start."""
    tags = {f"test/{name}/{key}": entry[key] for name, entry in scores.items() for key in entry.keys() & config.scores}
    try:
        check_trackers(config.train.trackers)
        with closing(Trackers(config)) as trackers:
            trackers.log(tags, step)
    except UserError as error:
        log.warning("The scores are in %s only: %s", SCORES_FILE, error)


def describe_test_sets(scores: dict[str, dict], config: Config) -> str:
    """Return each test set's size and scores as text for the user."""

    def describe(name: str, entry: dict) -> str:
        size = plural(entry["sentences"], config.task.cls.nouns.row)
        seen = f", of which {entry['trained_on']:,} were trained on" if entry.get("trained_on") else ""
        return f"{name} ({size}{seen})\n{describe_scores(entry, config.scores)}"

    return "\n\n".join(describe(name, entry) for name, entry in scores.items())
