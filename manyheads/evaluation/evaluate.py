"""A run's test sets, translated by its model and scored."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.config.schema import Config
from manyheads.data.corpus import evaluation_corpora
from manyheads.data.manifest import MANIFEST_FILE, VALID_FILE, HeldOut, Manifest
from manyheads.errors import UserError
from manyheads.evaluation.scores import score
from manyheads.files import sha256_of_json, write_text

log = logging.getLogger(__name__)

SCORES_FILE = "scores.json"


@dataclass(frozen=True)
class Evaluation:
    config: Config
    model: ModelFolder
    test_sets: dict[str, HeldOut]

    @classmethod
    def of(cls, config: Config) -> "Evaluation":
        """Of the test sets, or of the validation set if there are none."""
        data = config.data
        test_sets = {name: corpus.held_out() for name, corpus in evaluation_corpora(data).items()}
        if data.clean.overlap and (config.data_dir / MANIFEST_FILE).exists():
            kept_apart = Manifest.of(config.data_dir).kept_apart
            for name in [name for name, entry in test_sets.items() if entry.fingerprint not in kept_apart]:
                log.warning("data.test.%s came after the data was prepared, so training may have seen it", name)
        if not test_sets and data.valid:
            test_sets = {"valid": HeldOut.read(config.data_dir / VALID_FILE)}
        if not test_sets:
            raise UserError("there is nothing to evaluate on: add data.test.NAME.source=F data.test.NAME.target=F")
        return cls(config, ModelFolder.find(config.run_dir), test_sets)

    def translations_file(self, name: str) -> Path:
        return self.config.run_dir / "translations" / f"{name}.txt"

    def saved_scores(self) -> dict[str, dict] | None:
        """Those in the run folder, if they are from these weights, sentences and settings."""
        try:
            saved = json.loads((self.config.run_dir / SCORES_FILE).read_bytes())
            is_current = all(
                saved[name]["inputs"] == self._inputs(name) and self.translations_file(name).exists()
                for name in self.test_sets
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return {name: saved[name] for name in self.test_sets} if is_current else None

    def record(self, translations: dict[str, list[str]]) -> dict[str, dict]:
        """Score the translations of each test set, and save both."""
        scores = {}
        for name, lines in translations.items():
            self.translations_file(name).parent.mkdir(exist_ok=True)
            write_text(self.translations_file(name), "".join(f"{line}\n" for line in lines))
            test_set = self.test_sets[name]
            scores[name] = {
                **score(lines, test_set.references, test_set.target_lang, self.config.score),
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
