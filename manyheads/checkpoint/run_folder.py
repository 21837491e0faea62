"""The layout of a run folder, and the rule that it holds one run only."""

import logging
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from manyheads.config.choice import TaskChoice
from manyheads.config.loading import Overrides, load_config
from manyheads.config.run_record import CONFIG_FILE, SECRETS_FILE, is_record, write_record
from manyheads.config.schema import Config
from manyheads.config.walking import leaves, slot_at
from manyheads.errors import UserError
from manyheads.files import remove_folder, sha256_of_json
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
    "model.json",
    "progress.json",
    "tokenizer.model",
    "weights.json",
    "optimizer.json",
    "manifest.json",
    "valid.json",
    "weights-*.safetensors",
    "optimizer-*.safetensors",
    "train-*.tar",
)

WITHOUT_WATCHERS = ("imports=[]", "train.callbacks=[]")  # to read a run's config when their modules may be gone


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, with its config, its checkpoints and its model. It need not exist yet."""

    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG_FILE

    def last_step(self) -> int:
        """Return the step of the newest checkpoint, or 0 if there is none."""
        return max(self.steps(), default=0)

    def checkpoint(self, step: int) -> Path:
        """Return the path of this step's checkpoint, whether or not it exists."""
        return self.path / "checkpoints" / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps of the checkpoints, oldest first."""
        folders = self.path.glob("checkpoints/step-" + "[0-9]" * 8)
        return sorted(int(folder.name.removeprefix("step-")) for folder in folders)

    @property
    def is_ours(self) -> bool:
        """Whether the folder has a config.yaml that manyheads wrote."""
        return is_record(self.config_file)

    @property
    def has_weights(self) -> bool:
        """Whether the folder has a checkpoint or an averaged model."""
        return bool(self.steps()) or (self / "model").exists()

    def lease(self) -> Lease:
        """Make the folder if need be, and return the lease, not yet taken, that keeps a second trainer out."""
        self.path.mkdir(parents=True, exist_ok=True)
        return Lease(self.path / ".lease")

    def read_config(self, overrides: Overrides = ()) -> Config:
        """Load the run's own config.yaml with these overrides, and with this folder as its `run_dir`."""
        if not self.config_file.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml")
        return load_config(self.config_file, [*overrides, f"run_dir={self.path}"])

    def write_config(self, config: Config) -> None:
        """Record the config as the run's own config.yaml."""
        write_record(config, self.path)

    def remove_checkpoint(self, step: int) -> None:
        """Remove a checkpoint. Any files that a user has put there move to the run's `kept` folder."""
        folder = self.checkpoint(step)
        for path in foreign_files(folder):
            kept = self.path / "kept" / folder.name / path.name
            while kept.exists():
                kept = kept.with_name(f"{kept.name}~")
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.rename(kept)
            log.info("%s is not part of its checkpoint, which is removed, so it is now %s", path, kept)
        remove_folder(folder)

    def check_can_hold(self, config: Config) -> None:
        """Refuse a folder that holds another run's results, or files that are not a run's."""
        if not self.is_ours:
            for name in (*RUNS_FILES, *self._answers_files(config)):
                if (self / name).exists():
                    raise UserError(
                        f"{self / name} is not from a manyheads run and would be overwritten: set another run_dir"
                    )
        elif self.has_weights:
            changes = list(fixed_changes(self.read_config(WITHOUT_WATCHERS), config))
            if changes:
                raise self.refusal(changes)

    def _answers_files(self, config: Config) -> list[str]:
        """Return the existing files that this config's answers would replace, relative to the folder."""
        answers = self.path.glob(f"{answers_folder(config.task)}/*.txt")
        replaced = (path for path in answers if path.stem in config.data.test or path.stem.startswith("valid"))
        return [str(path.relative_to(self.path)) for path in replaced]

    def refusal(self, changes: list[str]) -> UserError:
        """Return the error for a config that differs from this run's in these ways, with each way to go on."""
        keys = [change.partition(" ")[0] for change in changes]
        advice = [f"To go on with it as it is, run `manyheads train {shlex.quote(str(self.config_file))}`"]
        if all(slot_at(key).policy.on_resume == "phase" for key in keys):
            advice.append("To change it from its last checkpoint on, add --change")
        advice.append(
            f"For a new run set another run_dir, and add train.init_from={self.path} to start it from these weights"
        )
        return UserError(f"{self.path} holds a different run: {', '.join(changes)}. {'. '.join(advice)}")


def answers_folder(task: TaskChoice) -> str:
    """Return the name of the folder that holds the answers to the test sets."""
    return "translations" if task.cls.command == "translate" else "predictions"


def is_stored_file(path: Path) -> bool:
    """Return whether this is the name of a file of a model folder, a checkpoint or a data folder."""
    return any(fnmatchcase(path.name, pattern) for pattern in STORED_FILES)


def foreign_files(folder: Path) -> list[Path]:
    """Return what a model folder or a checkpoint holds that manyheads did not store there."""
    return [path for path in folder.iterdir() if not is_stored_file(path)] if folder.is_dir() else []


def fixed_changes(old: Config, new: Config) -> Iterator[str]:
    """Yield a phrase for each key that differs between two configs, and that may not simply change on a resume."""
    before = _fixed_values(old)
    now = _fixed_values(new)
    for key in now | before:
        if before.get(key) != now.get(key):
            yield f"{key} was {before.get(key)} and is now {now.get(key)}"


def settings_fingerprint(config: Config, step: int) -> str:
    """Return a hash of the settings that the steps up to this one are trained with."""
    phases = [phase.model_dump(mode="json") for phase in config.phases if phase.after < step]
    return sha256_of_json([_fixed_values(config), phases])


def _fixed_values(config: Config) -> dict[str, Any]:
    """Return the values that may not simply change on a resume, by dotted key. Those judged by content are left out."""
    slots = leaves(config.model_dump(mode="json"))
    return {slot.key: value for slot, value in slots if slot.policy.on_resume != "free" and not slot.policy.by_content}
