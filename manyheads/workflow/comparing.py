"""Gathering what `compare` compares: files of translations, and those that run folders hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder, answers_folder
from manyheads.checkpoint.scores_file import ScoresFile
from manyheads.checkpoint.test_sets import sets_to_score
from manyheads.config.schema import Config
from manyheads.config.score import ScoreConfig
from manyheads.data.corpora.text import read_lines
from manyheads.data.manifest import HeldOut
from manyheads.data.task_data import task_of
from manyheads.derived import DerivedFile
from manyheads.errors import UserError
from manyheads.metrics.base import measure
from manyheads.metrics.contest import Contest, System
from manyheads.workflow.scoring import read_translations


@dataclass(frozen=True)
class _Run:
    """A run folder, with the test sets on which its present model has been scored."""

    path: Path
    config: Config
    test_sets: dict[str, HeldOut]
    scores: dict[str, dict]

    @classmethod
    def at(cls, path: Path) -> Self:
        """Open a run folder, and refuse one that has no translations by its present model."""
        if not RunFolder(path).config_file.is_file():
            raise UserError(f"{path} is not a run folder. To compare a file of translations, give it as --hyp")
        config = RunFolder(path).read_config(WITHOUT_WATCHERS)
        if config.task.cls.command != "translate":
            raise UserError(f"{path} is a run for {config.task}, and only translations and summaries are compared")
        model = ModelFolder.find(path)
        scores = ScoresFile.of(path).scores_of(model)
        test_sets = {name: rows for name, rows in sets_to_score(config, model.card.labels).items() if name in scores}
        if not test_sets:
            raise UserError(f"{path} has no translations by its present model: run manyheads evaluate {path}")
        return cls(path, config, test_sets, scores)

    def system(self, name: str) -> System:
        """Return its translations of a test set. Refuse them unless they give the scores that were recorded."""
        file = DerivedFile(self.path / answers_folder(self.config.task) / f"{name}.txt")
        is_whole = file.made_from() is not None if file.is_ours else file.path.is_file()  # format 2 has no record
        lines = list(read_lines(file.path)) if is_whole else []
        if not self._are_as_scored(lines, name):
            raise UserError(f"{file.path} or its test set has changed since: run manyheads evaluate {self.path}")
        return System(str(self.path), lines)

    def _are_as_scored(self, lines: list[str], name: str) -> bool:
        """Return whether these lines still get their recorded score by the task's last metric, such as chrF."""
        held_out = self.test_sets[name]
        if len(lines) != len(held_out.rows):
            return False
        metrics = self.config.task.cls.metrics[-1:]
        wanted = ScoreConfig(tokenize=self.config.score.tokenize)
        score = wanted.metrics_beside(metrics)[0].cls.scores[0]
        now = measure(metrics, lines, self.references(name), held_out.target_lang, wanted, self.sources(name))
        return math.isclose(now[score], self.scores[name].get(score, now[score]), abs_tol=1e-6)

    def references(self, name: str) -> list[Sequence[str]]:
        """Return a test set's first references, then its second, and so on."""
        return task_of(self.config.resolved_data).all_references(self.test_sets[name].rows)

    def sources(self, name: str) -> list[str]:
        """Return a test set's sources, without the prefix and the tags that the model is given."""
        return self.test_sets[name].plain_sources(self.config.data.prefix, self.config.resolved_data.tags)


def contests_of_runs(paths: Sequence[Path], test_set: str | None, wanted: ScoreConfig) -> dict[str, Contest]:
    """Return a contest of these runs on each test set that they all have, or only on the one that is named."""
    runs = list(map(_Run.at, paths))
    first = runs[0]
    shared = [name for name in first.test_sets if all(name in run.test_sets for run in runs)]
    names = [name for name in shared if test_set in (None, name)]
    if not names:
        held = ". ".join(f"{run.path} has {', '.join(run.test_sets)}" for run in runs)
        raise UserError(f"these runs share no test set{f' named {test_set}' if test_set else ''}. {held}")
    wanted = wanted.model_copy(update={"tokenize": wanted.tokenize or first.config.score.tokenize})
    contests = {}
    for name in names:
        references = first.references(name)
        for run in runs:
            if run.references(name) != references:
                raise UserError(f"the test set {name} has other sentences in {run.path} than in {first.path}")
        systems = [run.system(name) for run in runs]
        lang = first.test_sets[name].target_lang
        contests[name] = Contest(systems, references, first.sources(name), lang, wanted, first.config.task.cls.metrics)
    return contests


def with_files(
    contests: dict[str, Contest], hyps: Sequence[Path], column: str | None, encoding: str | None
) -> dict[str, Contest]:
    """Return the contest of some runs, with the translations of these files as further systems."""
    if not hyps:
        return contests
    if len(contests) > 1:
        raise UserError(f"say with --test-set which of {', '.join(contests)} the files of --hyp translate")
    ((name, contest),) = contests.items()
    systems = [System(str(path), read_translations(path, contest.lang, column, encoding)) for path in hyps]
    for system in systems:
        if len(system.lines) != len(contest):
            raise UserError(f"{system.name} has {len(system.lines)} lines, but the test set {name} has {len(contest)}")
    return {name: replace(contest, systems=[*contest.systems, *systems])}
