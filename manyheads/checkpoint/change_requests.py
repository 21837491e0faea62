"""Requests to a run that is training, which `manyheads change` leaves in its folder, and what they do to its config."""

import time
import uuid
from pathlib import Path
from typing import Any

from manyheads.checkpoint.length import with_steps_as_timed, with_steps_of_epochs
from manyheads.config.loading import merged
from manyheads.config.phases import PHASE_KEYS
from manyheads.config.reading import validate
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.files import Record

# Besides the keys of a phase, these can change without a restart. They hold for the whole run, as on a resume.
LIVE_TRAIN_KEYS = (
    "steps",
    "epochs",
    "minutes",
    "log_every",
    "layer_norms_every",
    "validate_every",
    "patience",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "outlier_deviations",
    "max_skipped_steps",
)


class ChangeRequest(Record):
    """New values by section and key, and whether a checkpoint or a validation is wanted at once."""

    values: dict[str, dict[str, Any]] = {}
    checkpoint: bool = False
    validation: bool = False

    def leave_in(self, run_dir: Path) -> Path:
        """Write the request where the run looks for it, and return its path. A corpus's address may hold a secret."""
        path = run_dir / "requests" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        path.parent.mkdir(exist_ok=True)
        self.write(path, is_private="train" in self.values.get("data", {}))
        return path


class Answer(Record):
    """What a run has done about a request."""

    message: str
    is_refusal: bool = False


def waiting_requests(run_dir: Path) -> list[Path]:
    """Return the files of the requests that have no answer yet, oldest first."""
    return sorted(run_dir.glob("requests/[0-9]*.json"))


def answer_file(request: Path) -> Path:
    """Return the path of a request's answer."""
    return request.with_suffix(".answer")


def with_changes(plan: Config, values: dict[str, dict[str, Any]], step: int) -> Config:
    """Return a run's config with these values from the step after `step` on. Those that affect it become a phase."""
    now = plan.at(step + 1).model_dump(mode="json")
    whole = plan.model_dump(mode="json")
    phases = {phase["after"]: phase for phase in whole["phases"]}
    for section, keys in values.items():
        for key, value in keys.items():
            if key not in PHASE_KEYS.get(section, ()):
                whole[section][key] = value
            elif value != now[section][key]:
                phases[step] = merged(phases.get(step, {"after": step}), {section: {key: value}})
    changed = validate(Config, whole | {"phases": [phases[after] for after in sorted(phases)]}, "the change")
    changed = with_steps_as_timed(with_steps_of_epochs(changed), plan, step)
    if changed.train.steps != plan.train.steps and changed.train.steps < step:
        raise UserError(f"that would end the run at step {changed.train.steps}, and it has done step {step}")
    if bool(changed.train.validate_every) != bool(plan.train.validate_every):
        raise UserError("to turn validation on or off, stop the run and give train.validate_every as it resumes")
    return changed
