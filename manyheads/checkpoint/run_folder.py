"""The layout of a run folder, and the rule that it holds one run only."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from manyheads.config.loading import Overrides, load_config
from manyheads.config.schema import CHANGEABLE, Config
from manyheads.config.seams import IN_CONFIG
from manyheads.errors import UserError
from manyheads.files import write_text
from manyheads.lease import Lease

SCORES_FILE = "scores.json"
_HEADER = "# The resolved config of this run, written by manyheads.\n"

# What may differ when a run is continued. The corpora may move: their content is compared, in the manifest.
FREE_KEYS = (
    "run_dir",
    "imports",
    "train.trackers",
    "train.callbacks",
    "train.loss.teacher",
    "parallel",
    "average",
    "decode",
    "score",
    "phases",  # `run_config.py` keeps those that have begun
    *(f"data.{key}" for key in ("dir", "store", "train", "valid", "test", "tokenizer", "max_lost", "clean.score.by")),
    *(
        f"train.{key}"
        for key in ("steps", "micro_batch_tokens", "precision", "compile", "patience", "best_by", "max_skipped_steps")
    ),
    *(
        f"train.{key}"
        for key in ("log_every", "layer_norms_every", "samples", "profile", "validate_every", "valid_beam")
    ),
    *(f"train.{key}" for key in ("keep_optimizer_every", "fp8", "graphs", "routes", "outlier_deviations", "rollbacks")),
    *(f"train.{key}" for key in ("checkpoint_every", "checkpoint_minutes", "checkpoint_copy_gib", "keep_checkpoints")),
)
WITHOUT_WATCHERS = ("imports=[]", "train.callbacks=[]")  # to read a run's config when their modules may be gone


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    def last_step(self) -> int:
        return max(self.steps(), default=0)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Of the checkpoints, oldest first."""
        return sorted(
            int(path.name.removeprefix("step-")) for path in self.path.glob("checkpoints/step-" + "[0-9]" * 8)
        )

    @property
    def is_ours(self) -> bool:
        return self.config_file.is_file() and self.config_file.read_bytes().startswith(_HEADER.encode())

    @property
    def has_weights(self) -> bool:
        return bool(self.steps()) or (self / "model").exists()

    def lease(self) -> Lease:
        self.path.mkdir(parents=True, exist_ok=True)
        return Lease(self.path / ".lease")

    def read_config(self, overrides: Overrides = ()) -> Config:
        if not self.config_file.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml")
        return load_config(self.config_file, [*overrides, f"run_dir={self.path}"])

    def read_scores(self) -> dict[str, dict]:
        """By test set. There are none if the file is damaged, since `evaluate` can make it again."""
        try:
            scores = json.loads((self / SCORES_FILE).read_bytes())
            return {name: entry for name, entry in scores.items() if entry["trained_to"] >= 0}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}

    def write_config(self, config: Config) -> None:
        write_text(self.config_file, dump_config(config))

    def check_can_hold(self, config: Config) -> None:
        """Refuse a folder that holds another run's results, or files that are not a run's."""
        if not self.is_ours:
            for name in ("config.yaml", "checkpoints", "model", "metrics.jsonl", "scores.json"):
                if (self / name).exists():
                    raise UserError(
                        f"{self / name} is not from a manyheads run and would be overwritten: set another run_dir"
                    )
        elif self.has_weights and (changes := list(fixed_changes(self.read_config(WITHOUT_WATCHERS), config))):
            raise self.refusal(changes)

    def refusal(self, changes: list[str]) -> UserError:
        keys = (change.partition(" ")[0].partition(".") for change in changes)
        can_change = all(key in CHANGEABLE.get(section, ()) for section, _, key in keys)
        return UserError(
            f"{self.path} holds a different run: {', '.join(changes)}. "
            + "To change it from its last checkpoint on, add --change. " * can_change
            + f"For a new run set another run_dir, and add train.init_from={self.path} to start it from these weights"
        )


def dump_config(config: Config) -> str:
    return _HEADER + yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def fixed_changes(old: Config, new: Config) -> Iterator[str]:
    before, now = (dict(_fixed_keys(config.model_dump(mode="json"))) for config in (old, new))
    for key in now | before:
        if before.get(key) != now.get(key):
            yield f"{key} was {before.get(key)} and is now {now.get(key)}"


def _fixed_keys(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, given in values.items():
        value = {"name": given} if prefix + name in IN_CONFIG and isinstance(given, str) else given
        if prefix + name not in FREE_KEYS:
            yield from _fixed_keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
