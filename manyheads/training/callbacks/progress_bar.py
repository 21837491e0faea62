"""A progress bar on a terminal, and plain lines anywhere else."""

import logging

from tqdm import tqdm

from manyheads.metrics.base import title_of
from manyheads.training.callbacks.base import Callback

log = logging.getLogger(__name__)

_SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/lr": "lr {:.2e}",
    "speed/tokens_per_second": "{:,.0f} tokens/s",
    "valid/loss": "valid loss {:.3f}",
}


class ProgressBar(Callback):
    """The callback that shows the step, the loss, the speed and the validation scores."""

    def on_start(self, step: int) -> None:
        chief_score = next(iter(self.trainer.config.scores))
        self._shown = _SHOWN | {f"valid/{chief_score}": f"valid {title_of(chief_score)} {{:.2f}}"}
        hidden = None if self.is_main else True
        self._bar = tqdm(
            total=self.trainer.plan.train.steps, initial=step, unit="step", dynamic_ncols=True, disable=hidden
        )

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        self._bar.total = self.trainer.plan.train.steps
        self._bar.update(min(step, 1))
        shown = "  ".join(form.format(metrics[tag]) for tag, form in self._shown.items() if tag in metrics)
        if not shown:
            return
        in_bar = not self._bar.disable and "valid/loss" not in metrics
        if in_bar:
            self._bar.set_postfix_str(shown)
        log.log(logging.DEBUG if in_bar else logging.INFO, "step %d/%d  %s", step, self._bar.total, shown)

    def close(self) -> None:
        self._bar.close()
