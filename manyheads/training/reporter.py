"""What a run shows: TensorBoard, `metrics.jsonl`, and a progress bar on a terminal or else plain lines."""

import logging
import time
from typing import Any

from tqdm import tqdm

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.training.metrics import METRICS_FILE, append_metrics, rewind_metrics

log = logging.getLogger(__name__)

_SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/lr": "lr {:.2e}",
    "speed/tokens_per_second": "{:,.0f} tokens/s",
    "valid/loss": "valid loss {:.3f}",
    "valid/bleu": "valid BLEU {:.2f}",
}


class Reporter:
    """Every rank has one; only the main rank's writes anything."""

    def __init__(self, run: RunFolder, accelerator: Any, done: int, steps: int) -> None:
        self._file, self._accelerator, self._steps = run / METRICS_FILE, accelerator, steps
        self._is_main = accelerator.is_main_process
        if self._is_main:
            rewind_metrics(self._file, done)
        accelerator.init_trackers("tensorboard", init_kwargs={"tensorboard": {"purge_step": done + 1}})
        self._bar = tqdm(
            total=steps, initial=done, unit="step", dynamic_ncols=True, disable=None if self._is_main else True
        )
        self._tokens, self._since = 0, time.monotonic()

    def count(self, tokens: int) -> None:
        self._tokens += tokens
        self._bar.update()

    def speed(self) -> float:
        """Target tokens a second of wall time, since the last call."""
        tokens, since = self._tokens, self._since
        self._tokens, self._since = 0, time.monotonic()
        return tokens / (self._since - since)

    def report(self, step: int, metrics: dict[str, float]) -> None:
        if not (self._is_main and metrics):
            return
        append_metrics(self._file, step, metrics)
        self._accelerator.log(metrics, step)
        shown = "  ".join(form.format(metrics[tag]) for tag, form in _SHOWN.items() if tag in metrics)
        in_bar = not self._bar.disable and "valid/loss" not in metrics
        if in_bar:
            self._bar.set_postfix_str(shown)
        log.log(logging.DEBUG if in_bar else logging.INFO, "step %d/%d  %s", step, self._steps, shown)

    def close(self) -> None:
        self._bar.close()
        for tracker in self._accelerator.trackers:
            tracker.finish()
