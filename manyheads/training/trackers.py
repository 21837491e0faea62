"""The experiment trackers of `train.trackers`, through accelerate's classes for them. One process writes to them."""

import json
import logging
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from manyheads.config.run_record import public_values
from manyheads.config.schema import Config
from manyheads.config.train import TrackerConfig
from manyheads.errors import Damaged, UserError, first_line_of
from manyheads.files import Record, is_copy_of, set_aside
from manyheads.training.tracker_thread import TrackerThread

log = logging.getLogger(__name__)

_IDS_FILE = "trackers.json"
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_ID_OPTIONS = {"wandb": "id", "mlflow": "run_id"}


class _Ids(Record):
    """The run's id in each tracker, and the folder that they were given for.

    With these, a resumed run and its test scores go to each tracker's same entry. A copy of the run gets its own.
    """

    folder: str
    ids: dict[str, str]


def check_trackers(trackers: Iterable[TrackerConfig]) -> None:
    """Refuse a tracker that accelerate does not know, or whose library is not installed."""
    names = {tracker.name for tracker in trackers} - {"tensorboard"}
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    unavailable = names - set(map(str, get_available_trackers()))
    if not unavailable:
        return
    name = min(unavailable)
    if name in LOGGER_TYPE_TO_CLASS:
        raise UserError(f"train.trackers: {name} is not installed. Run: pip install {name}")
    raise UserError(f"train.trackers: {name} must be one of {', '.join(LOGGER_TYPE_TO_CLASS)}")


def hyperparameters(config: Config) -> dict[str, int | float | str]:
    """Return the seed and the settings of the model and its training by dotted key, without secrets."""
    public = public_values(config)
    flat: dict[str, int | float | str] = {"seed": config.seed}
    for section in ("model", "optimizer", "train", "parallel"):
        for key, value in public[section].items():
            flat[f"{section}.{key}"] = value if isinstance(value, int | float) else str(value)
    return flat


class Trackers:
    """All of a run's trackers, logged to as one.

    TensorBoard only writes files. Each of the others has a thread, so that its server cannot hold a run up.
    """

    def __init__(self, config: Config, training_from: int | None = None) -> None:
        """Start the trackers. `training_from` is the last step that is done, if training is to go on from it."""
        self._config = config
        self._training_from = training_from
        self._ids = _read_ids(config.run_dir) if training_from != 0 else {}
        self._ids_lock = threading.Lock()
        self._threads: dict[str, TrackerThread] = {}
        self.tensorboard: Any = None
        for settings in config.train.trackers:
            tracker = self._new(settings)
            if settings.name == "tensorboard":
                tracker.start()
                self.tensorboard = tracker
            else:
                del sys.argv[1:]  # W&B would send the command line, in which an override may hold a secret
                self._threads[settings.name] = TrackerThread(
                    settings.name, partial(self._start, settings.name, tracker)
                )

    def _new(self, settings: TrackerConfig) -> Any:
        """Make accelerate's object for a tracker, without starting it."""
        from accelerate import PartialState
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS
        from accelerate.utils import patch_environment
        from torch.distributed import is_initialized

        lone_process = {} if is_initialized() else dict.fromkeys(_WORLD_SIZES, 1)
        with patch_environment(**lone_process):
            PartialState(cpu=True)  # the trackers need it, and a lone process must not look for other ranks
        name = settings.name
        run_dir = self._config.run_dir
        users_options = dict(settings.model_extra or {})
        tracker_class = LOGGER_TYPE_TO_CLASS[name]
        project = users_options.pop("project", "manyheads")
        defaults: dict[str, dict[str, Any]] = {
            # It forgets what earlier event files hold from this step on, so that curves do not fold back.
            "tensorboard": {"purge_step": self._training_from and self._training_from + 1},
            "wandb": {"name": run_dir.name, "dir": run_dir, "resume": "allow"},
            "mlflow": {"run_name": run_dir.name},
        }
        options = defaults.get(name, {})
        if name in self._ids:
            options[_ID_OPTIONS[name]] = self._ids[name]
        if tracker_class.requires_logging_directory:
            options["logging_dir"] = run_dir
        try:
            return tracker_class(name if name == "tensorboard" else project, **options | users_options)
        except Exception as error:  # each library has its own
            raise UserError(f"train.trackers: {name} did not start: {first_line_of(error)}") from None

    def _start(self, name: str, tracker: Any) -> Any:
        """Start a tracker and return it. Its id is recorded, and a new entry for training gets the settings."""
        is_new = name not in self._ids
        tracker.start()
        if name in _ID_OPTIONS:
            with self._ids_lock:
                self._ids[name] = tracker.tracker.id if name == "wandb" else tracker.tracker.info.run_id
                _Ids(folder=str(self._config.run_dir), ids=self._ids).write(self._config.run_dir / _IDS_FILE)
        if is_new and self._training_from is not None:
            try:
                tracker.store_init_configuration(hyperparameters(self._config))
            except Exception as error:  # it has started, and must not be started twice
                log.warning("The tracker %s did not take the settings (%s)", name, first_line_of(error))
        return tracker

    def log(self, metrics: dict[str, float], step: int) -> None:
        """Give the metrics to every tracker. One that fails is warned of, and raises nothing."""
        for name, thread in self._threads.items():
            is_late = name == "wandb" and self._training_from is None  # it drops what is given for a step that is over
            thread.log(metrics, None if is_late else step)
        if self.tensorboard:
            try:
                self.tensorboard.log(metrics, step=step)
            except Exception as error:  # metrics.jsonl has them too
                log.warning("The tracker tensorboard did not take the metrics (%s)", type(error).__name__)

    def close(self) -> None:
        """Finish every tracker, with a limited wait for each server."""
        for thread in self._threads.values():
            thread.close()
        if self.tensorboard:
            with suppress(OSError):  # `log` has said so
                self.tensorboard.finish()


def _read_ids(run_dir: Path) -> dict[str, str]:
    """Return the run's id in each tracker. There are none for a copy of a run, or if the file is damaged."""
    path = run_dir / _IDS_FILE
    if not path.exists():
        return {}
    with suppress(ValueError, RecursionError):  # up to format 2, the file had the ids alone
        bare = json.loads(path.read_bytes())
        if isinstance(bare, dict) and bare.keys() <= _ID_OPTIONS.keys():
            return bare
    try:
        record = _Ids.read(path)
    except Damaged as error:
        log.warning("%s. It is kept as %s, and the trackers get new entries", error, set_aside(path).name)
        return {}
    return {} if is_copy_of(record.folder, run_dir) else record.ids
