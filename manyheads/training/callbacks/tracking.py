"""A run's metrics, to `metrics.jsonl` and the trackers."""

import logging

from manyheads.training import dashboard
from manyheads.training.callbacks.base import Callback, Recovery
from manyheads.training.metrics_file import METRICS_FILE, append_metrics, rewind_metrics
from manyheads.training.trackers import Trackers
from manyheads.training.validation import Samples

log = logging.getLogger(__name__)


class Tracking(Callback):
    """The callback that writes the metrics to `metrics.jsonl` and the trackers, and logs each new phase."""

    _trackers: Trackers | None = None  # on the main rank only

    def on_start(self, step: int) -> None:
        if not self.is_main:
            return
        config = self.trainer.config
        self._trackers = Trackers(config, step)
        self._file = config.run_dir / METRICS_FILE
        rewind_metrics(self._file, step)
        if tensorboard := self._trackers.tensorboard:
            dashboard.write_start(tensorboard, config, step, self.trainer.precision, self.trainer.grid)

    def before_step(self, step: int) -> None:
        if phase := next((phase for phase in self.trainer.plan.phases if phase.after == step - 1), None):
            log.info("From step %d: %s", step, phase)
            if self._trackers and self._trackers.tensorboard:
                dashboard.write_change(self._trackers.tensorboard, str(phase), step)

    def after_recovery(self, step: int, recovery: Recovery) -> None:
        if self._trackers and self._trackers.tensorboard:
            dashboard.write_recovery(self._trackers.tensorboard, recovery, step)

    def on_validation(self, step: int, metrics: dict[str, float], samples: Samples) -> None:
        if self._trackers and self._trackers.tensorboard:
            dashboard.write_samples(self._trackers.tensorboard, samples, step)

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        if self._trackers and metrics:
            numbers = {tag: value if isinstance(value, int) else float(value) for tag, value in metrics.items()}
            append_metrics(self._file, step, numbers)
            self._trackers.log(numbers, step)
            if self._trackers.tensorboard and self.trainer.config.train.samples and self.trainer.step_source.shown:
                dashboard.write_training_samples(self._trackers.tensorboard, self.trainer.step_source.shown, step)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
