"""The experiment trackers of `train.trackers`, through accelerate's classes for them. One process writes to them."""

import json
import logging
from typing import Any

from manyheads.config.schema import Config, TrackerConfig
from manyheads.errors import UserError
from manyheads.files import write_text

log = logging.getLogger(__name__)

_IDS_FILE = "trackers.json"  # so that a resumed run, and its test scores, go to the tracker's same run
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_ID_OPTIONS = {"wandb": "id", "mlflow": "run_id"}


def check_trackers(config: Config) -> None:
    if names := {tracker.name for tracker in config.train.trackers} - {"tensorboard"}:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

        for name in names - set(map(str, get_available_trackers())):
            if name in LOGGER_TYPE_TO_CLASS:
                raise UserError(f"train.trackers: {name} is not installed. Run: pip install {name}")
            raise UserError(f"train.trackers: {name} must be one of {', '.join(LOGGER_TYPE_TO_CLASS)}")


def hyperparameters(config: Config) -> dict[str, Any]:
    sections = config.model_dump(mode="json", include={"model", "optimizer", "train", "parallel"})
    return {"seed": config.seed} | {
        f"{section}.{key}": value if isinstance(value, int | float) else str(value)
        for section, values in sections.items()
        for key, value in values.items()
    }


class Trackers:
    def __init__(self, config: Config, training_from: int | None = None) -> None:
        """`training_from` is the last step that is done, if training is about to go on from it."""
        self._config, self._training_from, path = config, training_from, config.run_dir / _IDS_FILE
        self._ids = json.loads(path.read_bytes()) if training_from != 0 and path.exists() else {}
        self.by_name = {choice.name: self._start(choice) for choice in config.train.trackers}
        if self._ids:
            write_text(path, json.dumps(self._ids))

    def _start(self, choice: TrackerConfig) -> Any:
        from accelerate import PartialState
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS
        from accelerate.utils import patch_environment
        from torch.distributed import is_initialized

        with patch_environment(**{} if is_initialized() else dict.fromkeys(_WORLD_SIZES, 1)):
            PartialState(cpu=True)  # the trackers need it, and a lone process must not look for other ranks
        name, run_dir, given = choice.name, self._config.run_dir, dict(choice.model_extra or {})
        kind, project = LOGGER_TYPE_TO_CLASS[name], given.pop("project", "manyheads")
        defaults: dict[str, dict[str, Any]] = {
            # It forgets what earlier event files hold from this step on, so that curves do not fold back.
            "tensorboard": {"purge_step": self._training_from and self._training_from + 1},
            "wandb": {"name": run_dir.name, "dir": run_dir, "resume": "allow"},
            "mlflow": {"run_name": run_dir.name},
        }
        options = defaults.get(name, {}) | ({_ID_OPTIONS[name]: self._ids[name]} if name in self._ids else {})
        options |= {"logging_dir": run_dir} if kind.requires_logging_directory else {}
        try:
            tracker = kind(name if name == "tensorboard" else project, **options | given)
            tracker.start()
            if name != "tensorboard" and name not in self._ids and self._training_from is not None:
                tracker.store_init_configuration(hyperparameters(self._config))
        except Exception as error:  # each library has its own
            raise UserError(f"train.trackers: {name} did not start: {type(error).__name__}: {error}") from None
        if name in _ID_OPTIONS:
            self._ids[name] = tracker.tracker.id if name == "wandb" else tracker.tracker.info.run_id
        return tracker

    def log(self, metrics: dict[str, float], step: int) -> None:
        for name, tracker in self.by_name.items():
            is_late = name == "wandb" and self._training_from is None  # it drops what is given for a step that is over
            try:
                tracker.log(metrics, step=None if is_late else step)
            except Exception as error:  # metrics.jsonl has them too, so a server that is down must not end a run
                log.warning("The tracker %s did not take the metrics (%s)", name, type(error).__name__)

    def close(self) -> None:
        for name, tracker in self.by_name.items():
            try:
                tracker.finish()
            except Exception as error:
                log.warning("The tracker %s did not finish (%s)", name, type(error).__name__)
