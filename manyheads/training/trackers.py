"""The experiment trackers of `train.trackers`, through accelerate's classes for them. One process writes to them."""

import json
import logging
import sys
import threading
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
    """With these, a resumed run and its test scores go to each tracker's same entry. A copy of the run gets its own."""

    folder: str
    ids: dict[str, str]


def check_trackers(config: Config) -> None:
    if names := {tracker.name for tracker in config.train.trackers} - {"tensorboard"}:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

        for name in names - set(map(str, get_available_trackers())):
            if name in LOGGER_TYPE_TO_CLASS:
                raise UserError(f"train.trackers: {name} is not installed. Run: pip install {name}")
            raise UserError(f"train.trackers: {name} must be one of {', '.join(LOGGER_TYPE_TO_CLASS)}")


def hyperparameters(config: Config) -> dict[str, Any]:
    public = public_values(config)
    sections = {name: public[name] for name in ("model", "optimizer", "train", "parallel")}
    return {"seed": config.seed} | {
        f"{section}.{key}": value if isinstance(value, int | float) else str(value)
        for section, values in sections.items()
        for key, value in values.items()
    }


class Trackers:
    """TensorBoard only writes files. Each of the others has a thread, so that its server cannot hold a run up."""

    def __init__(self, config: Config, training_from: int | None = None) -> None:
        """`training_from` is the last step that is done, if training is about to go on from it."""
        self._config = config
        self._training_from = training_from
        self._ids = _read_ids(config.run_dir) if training_from != 0 else {}
        self._ids_lock = threading.Lock()
        self._threads: dict[str, TrackerThread] = {}
        self.tensorboard: Any = None
        for choice in config.train.trackers:
            tracker = self._new(choice)
            if choice.name == "tensorboard":
                tracker.start()
                self.tensorboard = tracker
            else:
                del sys.argv[1:]  # W&B would send the command line, in which an override may hold a secret
                self._threads[choice.name] = TrackerThread(choice.name, partial(self._start, choice.name, tracker))

    def _new(self, choice: TrackerConfig) -> Any:
        """Make the tracker, which only keeps its options so far."""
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
            return kind(name if name == "tensorboard" else project, **options | given)
        except Exception as error:  # each library has its own
            raise UserError(f"train.trackers: {name} did not start: {first_line_of(error)}") from None

    def _start(self, name: str, tracker: Any) -> Any:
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
        for name, thread in self._threads.items():
            is_late = name == "wandb" and self._training_from is None  # it drops what is given for a step that is over
            thread.log(metrics, None if is_late else step)
        if self.tensorboard:
            try:
                self.tensorboard.log(metrics, step=step)
            except Exception as error:  # metrics.jsonl has them too
                log.warning("The tracker tensorboard did not take the metrics (%s)", type(error).__name__)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.close()
        if self.tensorboard:
            with suppress(OSError):  # `log` has said so
                self.tensorboard.finish()


def _read_ids(run_dir: Path) -> dict[str, str]:
    path = run_dir / _IDS_FILE
    if not path.exists():
        return {}
    with suppress(ValueError, RecursionError):  # up to format 2, the file had the ids alone
        if isinstance(bare := json.loads(path.read_bytes()), dict) and bare.keys() <= _ID_OPTIONS.keys():
            return bare
    try:
        record = _Ids.read(path)
    except Damaged as error:
        log.warning("%s. It is kept as %s, and the trackers get new entries", error, set_aside(path).name)
        return {}
    return {} if is_copy_of(record.folder, run_dir) else record.ids
