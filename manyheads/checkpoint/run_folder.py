"""The layout of a run folder, and the rule that it holds one run only."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from manyheads.config.loading import Overrides, load_config
from manyheads.config.run_record import CONFIG_FILE, SECRETS_FILE, is_record, write_record
from manyheads.config.schema import CHANGEABLE, Config
from manyheads.config.seams import IN_CONFIG
from manyheads.errors import UserError
from manyheads.files import remove_folder
from manyheads.lease import Lease

log = logging.getLogger(__name__)

SCORES_FILE = "scores.json"
CHOICE_FILE = "average.json"  # of `average --last` or `--best`
# What a run replaces in its folder, and the files that it stores in a model folder, a checkpoint or a data folder.
RUNS_FILES = (
    CONFIG_FILE,
    SECRETS_FILE,
    SCORES_FILE,
    CHOICE_FILE,
    "metrics.jsonl",
    "trackers.json",
    "checkpoints",
    "model",
)
STORED_FILES = (
    *(
        "model.json",
        "progress.json",
        "tokenizer.model",
        "weights.json",
        "optimizer.json",
        "manifest.json",
        "valid.json",
    ),
    *("weights-*.safetensors", "optimizer-*.safetensors", "train-*.tar"),
)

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
    "data.check_languages",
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
        return self.path / CONFIG_FILE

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
        return is_record(self.config_file)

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

    def write_config(self, config: Config) -> None:
        write_record(config, self.path)

    def remove_checkpoint(self, step: int) -> None:
        """Remove it, but for any files that a user has put there. Those move to the run's `kept` folder."""
        folder = self.checkpoint(step)
        for path in foreign_files(folder):
            kept = self.path / "kept" / folder.name / path.name
            while kept.exists():
                kept = kept.with_name(f"{kept.name}~")
            kept.parent.mkdir(parents=True, exist_ok=True)
            log.info("%s is not part of its checkpoint, which is removed, so it is now %s", path, path.rename(kept))
        remove_folder(folder)

    def check_can_hold(self, config: Config) -> None:
        """Refuse a folder that holds another run's results, or files that are not a run's."""
        if not self.is_ours:
            for name in (*RUNS_FILES, *self._answers_files(config)):
                if (self / name).exists():
                    raise UserError(
                        f"{self / name} is not from a manyheads run and would be overwritten: set another run_dir"
                    )
        elif self.has_weights and (changes := list(fixed_changes(self.read_config(WITHOUT_WATCHERS), config))):
            raise self.refusal(changes)

    def _answers_files(self, config: Config) -> list[str]:
        answers = self.path.glob(f"{answers_folder(config)}/*.txt")
        own = (path for path in answers if path.stem in config.data.test or path.stem.startswith("valid"))
        return [str(path.relative_to(self.path)) for path in own]

    def refusal(self, changes: list[str]) -> UserError:
        keys = (change.partition(" ")[0].partition(".") for change in changes)
        can_change = all(key in CHANGEABLE.get(section, ()) for section, _, key in keys)
        return UserError(
            f"{self.path} holds a different run: {', '.join(changes)}. "
            + "To change it from its last checkpoint on, add --change. " * can_change
            + f"For a new run set another run_dir, and add train.init_from={self.path} to start it from these weights"
        )


def answers_folder(config: Config) -> str:
    """Return the name of the folder that holds the answers to the test sets."""
    return "translations" if config.task.cls.command == "translate" else "predictions"


def is_stored_file(path: Path) -> bool:
    """Return whether this is the name of a file of a model folder, a checkpoint or a data folder."""
    return any(fnmatchcase(path.name, pattern) for pattern in STORED_FILES)


def foreign_files(folder: Path) -> list[Path]:
    """Return what a model folder or a checkpoint holds that manyheads did not store there."""
    return [path for path in folder.iterdir() if not is_stored_file(path)] if folder.is_dir() else []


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
