"""A run's test sets, answered by its model and scored."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_folder import SCORES_FILE
from manyheads.config.schema import Config
from manyheads.data.corpora.corpus import evaluation_corpora
from manyheads.data.corpora.inputs import Row
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.errors import UserError
from manyheads.evaluation.tasks import SOLVERS
from manyheads.evaluation.tasks.base import Verdict
from manyheads.files import sha256_of_json, write_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    config: Config
    model: ModelFolder
    test_sets: dict[str, HeldOut]

    @classmethod
    def of(cls, config: Config) -> "Evaluation":
        """Of the test sets, or of the validation set if there are none."""
        data, model = config.data, ModelFolder.find(config.run_dir)
        if config.task != model.card.task:
            raise UserError(f"{model.path} is a model for {model.card.task}, and not for task={config.task}")
        test_sets = {name: corpus.held_out(model.card.labels) for name, corpus in evaluation_corpora(data).items()}
        if data.clean.overlap and (config.data_dir / MANIFEST_FILE).exists():
            kept_apart = Manifest.of(config.data_dir).kept_apart
            for name in [name for name, entry in test_sets.items() if entry.fingerprint not in kept_apart]:
                log.warning("data.test.%s came after the data was prepared, so training may have seen it", name)
        if not test_sets and data.valid:
            test_sets = {"valid": HeldOut.read(config.data_dir / VALID_FILE)}
        if not test_sets:
            raise UserError("there is nothing to evaluate on: add a corpus, such as data.test.NAME.path=FILE")
        return cls(config, model, test_sets)

    def answers_file(self, name: str) -> Path:
        """It is empty for a task that is scored by likelihood."""
        folder = "translations" if self.config.task == "translation" else "predictions"
        return self.config.run_dir / folder / f"{name}.txt"

    def saved_scores(self) -> dict[str, dict] | None:
        """Those in the run folder, if they are from these weights, sentences and settings."""
        try:
            saved = json.loads((self.config.run_dir / SCORES_FILE).read_bytes())
            is_current = all(
                saved[name]["inputs"] == self._inputs(name) and self.answers_file(name).exists()
                for name in self.test_sets
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return {name: saved[name] for name in self.test_sets} if is_current else None

    def record(self, verdicts: dict[str, Verdict]) -> dict[str, dict]:
        """Save each test set's answers and scores."""
        scores = {}
        for name, (lines, found) in verdicts.items():
            self.answers_file(name).parent.mkdir(exist_ok=True)
            write_text(self.answers_file(name), "".join(f"{line}\n" for line in lines))
            scores[name] = {
                **found,
                "steps": self.model.card.steps,
                "trained_to": self.model.card.trained_to,
                "decode": self.config.decode.model_dump(),
                "inputs": self._inputs(name),
            }
        write_text(self.config.run_dir / SCORES_FILE, json.dumps(scores, indent=1) + "\n")
        return scores

    def _inputs(self, name: str) -> str:
        return sha256_of_json(
            [
                self.model.weights.index.files,
                self.model.card.trained_to,
                self.test_sets[name].fingerprint,
                self.config.score.model_dump(),
                self.config.decode.model_dump(),
            ]
        )


def describe_samples(task: str, rows: Sequence[Row], answers: Sequence[str]) -> str:
    """The first rows, as many as there are answers."""
    given, answered = ("source:", "translation:") if task == "translation" else ("input:", "prediction:")
    return "\n\n".join(
        f"{given:<13}{row[0]}\n{answered:<13}{answer}\n{'reference:':<13}{SOLVERS[task].reference(row)}"
        for row, answer in zip(rows, answers, strict=False)
    )
