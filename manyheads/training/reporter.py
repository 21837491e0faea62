"""What a run shows: TensorBoard, `metrics.jsonl`, and a progress bar on a terminal or else plain lines."""

import logging
from typing import Any

from tqdm import tqdm

from manyheads.config.schema import Config
from manyheads.config.tasks import TASKS, title_of
from manyheads.training import dashboard
from manyheads.training.metrics_file import METRICS_FILE, append_metrics, rewind_metrics
from manyheads.training.validation import Samples

log = logging.getLogger(__name__)

_SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/lr": "lr {:.2e}",
    "speed/tokens_per_second": "{:,.0f} tokens/s",
    "valid/loss": "valid loss {:.3f}",
}


class Reporter:
    """Every rank has one; only the main rank's writes anything."""

    def __init__(self, config: Config, accelerator: Any, done: int) -> None:
        self._file, self._accelerator, self._steps = config.run_dir / METRICS_FILE, accelerator, config.train.steps
        chief = TASKS[config.task].scores[0]
        self._shown = _SHOWN | {f"valid/{chief}": f"valid {title_of(chief)} {{:.2f}}"}
        self._is_main = accelerator.is_main_process
        # TensorBoard forgets what earlier event files hold from this step on, so that curves do not fold back.
        accelerator.init_trackers("tensorboard", init_kwargs={"tensorboard": {"purge_step": done + 1}})
        if self._is_main:
            rewind_metrics(self._file, done)
            dashboard.write_start(accelerator.get_tracker("tensorboard"), config, done)
        hidden = None if self._is_main else True
        self._bar = tqdm(total=self._steps, initial=done, unit="step", dynamic_ncols=True, disable=hidden)

    def show(self, step: int, samples: Samples) -> None:
        if self._is_main:
            dashboard.write_samples(self._accelerator.get_tracker("tensorboard"), samples, step)

    def report(self, step: int, metrics: dict[str, float]) -> None:
        self._bar.update()
        if not (self._is_main and metrics):
            return
        append_metrics(self._file, step, metrics)
        self._accelerator.log(metrics, step)
        shown = "  ".join(form.format(metrics[tag]) for tag, form in self._shown.items() if tag in metrics)
        in_bar = not self._bar.disable and "valid/loss" not in metrics
        if in_bar:
            self._bar.set_postfix_str(shown)
        log.log(logging.DEBUG if in_bar else logging.INFO, "step %d/%d  %s", step, self._steps, shown)

    def close(self) -> None:
        self._bar.close()
        for tracker in self._accelerator.trackers:
            tracker.finish()
