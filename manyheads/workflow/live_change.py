"""`manyheads change`: checking a change, leaving it for the run that is training, and waiting for the answer."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from manyheads.checkpoint.change_requests import LIVE_TRAIN_KEYS, Answer, ChangeRequest, answer_file, with_changes
from manyheads.checkpoint.launches import launches_of
from manyheads.checkpoint.length import lengths_displaced
from manyheads.checkpoint.retention import is_finished
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder
from manyheads.config.loading import load_config
from manyheads.config.phases import PHASE_KEYS
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.lease import is_held

log = logging.getLogger(__name__)


def request_change(run_dir: Path, overrides: Sequence[str], checkpoint: bool, validation: bool) -> str:
    """Ask a run for a change, a checkpoint or a validation, and return a message on what has come of that."""
    if not (overrides or checkpoint or validation):
        raise UserError("give some key=value, or --checkpoint or --validate")
    run = RunFolder(run_dir)
    plan = run.read_config(WITHOUT_WATCHERS)
    is_live = is_held(run / ".lease")
    if is_finished(plan) and not is_live:
        raise UserError(f"{run_dir} has finished. To train on, give these to `train` or `submit`, with --change")
    step = _step_reached(run)
    values = _values_of(plan.at(step + 1), overrides)
    with_changes(plan, values, step)  # to refuse at once what can be
    if "train" in values.get("data", {}):
        from manyheads.workflow.stages import prepare_data  # it brings in torch

        # As a phase at the very end, since the run goes on saving steps of its present data meanwhile.
        prepare_data(with_changes(plan, {"data": values["data"]}, max(step, plan.train.steps - 1)))
    request = ChangeRequest(values=values, checkpoint=checkpoint, validation=validation).leave_in(run_dir)
    if is_live:
        log.info("Waiting for the run to end its step. If you interrupt this, the request stands")
    while request.exists() and is_held(run / ".lease"):
        time.sleep(0.2)
    if not answer_file(request).exists():
        return f"{run_dir} is not training now. It takes this up after its next step, unless you remove {request}"
    answer = Answer.read(answer_file(request))
    answer_file(request).unlink()
    if answer.is_refusal:
        raise UserError(answer.message)
    return answer.message


def _step_reached(run: RunFolder) -> int:
    """Return the last step that the run is known to have done, or 1 if there is none."""
    return max(run.last_step(), *(launch.step for launch in launches_of(run.path)[-1:]), 1)


def _values_of(now: Config, overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the new values of the keys that the overrides name, by section. Refuse a key that needs a restart."""
    live = PHASE_KEYS | {"train": {*PHASE_KEYS["train"], *LIVE_TRAIN_KEYS}}
    wanted = load_config(now.model_dump(mode="json"), overrides).model_dump(mode="json")
    values: dict[str, dict[str, Any]] = {}
    for override in overrides:
        name = override.partition("=")[0]
        section, key, *_ = [*name.split("."), ""]
        if key not in live.get(section, ()):
            keys = ", ".join(f"{section}.{key}" for section, keys in live.items() for key in sorted(keys))
            raise UserError(f"{name} cannot change while a run trains. These can: {keys}")
        values.setdefault(section, {})[key] = wanted[section][key]
    for key in lengths_displaced([key for key, value in values.get("train", {}).items() if value]):
        if getattr(now.train, key):
            values["train"][key] = None
    return values
