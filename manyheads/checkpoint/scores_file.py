"""`scores.json`: the scores of one model, by test set."""

import json
from pathlib import Path

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.checkpoint.run_folder import SCORES_FILE
from manyheads.derived import DerivedFile


class ScoresFile(DerivedFile):
    """A folder's `scores.json`, with a record of which model the scores are of."""

    @classmethod
    def of(cls, folder: Path) -> "ScoresFile":
        """Return the scores file of this folder, whether or not it exists."""
        return cls(folder / SCORES_FILE)

    def entries(self) -> dict[str, dict]:
        """Return what the file holds, unchecked. There is nothing unless it has the shape that `evaluate` gives it."""
        try:
            scores = json.loads(self.path.read_bytes())
            return {name: entry for name, entry in scores.items() if entry["trained_to"] >= 0 and entry["inputs"]}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}

    def scores_of(self, model: ModelFolder) -> dict[str, dict]:
        """Return the entries if they are whole and are this model's. Up to format 2, only their steps can tell."""
        if self.is_ours:
            return self.entries() if self.made_from() == _made_from(model) else {}
        if model.card.lora and model.card.made_from:  # its steps were averaged in another way then
            return {}
        steps = [model.card.steps, model.card.trained_to]
        entries = self.entries()
        return {name: entry for name, entry in entries.items() if [entry.get("steps"), entry["trained_to"]] == steps}

    def add(self, scores: dict[str, dict], model: ModelFolder) -> None:
        """Write these scores beside the same model's on other test sets."""
        self.write_text(json.dumps(self.scores_of(model) | scores, indent=1) + "\n", _made_from(model))


def _made_from(model: ModelFolder) -> dict[str, str]:
    return {"model": model.fingerprint}
