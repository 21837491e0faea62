"""What TensorBoard gets besides scalars: a layout, the config, hyperparameters and samples."""

import textwrap
from typing import Any

from torch.utils.tensorboard.summary import hparams

from manyheads.backends.generic import DTYPES
from manyheads.config.run_record import dump_config
from manyheads.config.schema import Config
from manyheads.config.train import Precision
from manyheads.parallel.grid import Grid
from manyheads.training.attention_maps import draw
from manyheads.training.callbacks.base import Recovery
from manyheads.training.trackers import hyperparameters
from manyheads.training.validation import Samples
from manyheads.wording import without_secrets

_MARK_HEIGHT = 1.05  # of a recovery's mark, in times the loss


def _layout(config: Config, precision: Precision, grid: Grid) -> dict[str, dict[str, str | None]]:
    """Return sections of charts, each of the tags that match a pattern. It is None where this run logs none."""
    train = config.train
    validates = bool(config.data.valid and train.validate_every)
    has_scores = validates and (train.valid_beam > 0 or not config.task.cls.metrics)
    has_layers = 0 < train.layer_norms_every <= train.steps
    has_experts = config.model.experts > 0
    samples = train.loss.learns_from == "samples"
    compares = train.loss.learns_from.startswith("preferences")
    return {
        "1. Quality": {
            "Loss, with a mark at each recovery": "(train|valid)/loss$|recovery/",
            "Perplexity": "(train|valid)/perplexity",
            "Accuracy": "train/accuracy",
            "Reward": "train/reward" if samples else None,
            "Tokens in a sample": "train/length" if samples else None,
            "Divergence from the start": "train/divergence" if samples else None,
            "Chosen texts that are preferred": "(train|valid)/preferred" if compares else None,
            "Rewards of the chosen and the rejected": "train/.*_reward" if compares else None,
            "Validation scores": "valid/(?!loss|perplexity)" if has_scores else None,
        },
        "2. Health": {
            "Learning rate": "train/lr",
            "Gradient norm": "train/grad_norm",
            "Skipped steps": "train/skipped",
            "Recoveries": "run/recoveries",
            "Loss scale": "train/loss_scale" if precision == "fp16" else None,
        },
        "3. Speed": {
            "Target tokens a second": "speed/tokens_per_second",
            "TFLOP/s": "speed/teraflops",
            "Utilisation": "speed/utilisation" if grid.backend.peak_flops(DTYPES[precision]) else None,
            "Seconds of a step": "time/",
            "Slowest rank": "speed/slowest_rank$",
            "Its lag": "speed/slowest_rank_lag",
            "Peak GiB by stage": "memory/",
        },
        "4. Time": {
            "Goodput": "goodput/steps",
            "The rest of the time": "goodput/(?!steps)",
            "Hours left": "run/hours_left",
            "GPU-hours": None if grid.backend.on_host else "run/gpu_hours",
        },
        "5. Layers": {
            "Gradient norms": "grad_norm/" if has_layers else None,
            "Update norms": "update_norm/" if has_layers else None,
        },
        "6. Experts": {
            "The fullest one's load": "experts/most_load/" if has_experts else None,
            "The emptiest one's load": "experts/least_load/" if has_experts else None,
            "The router's entropy": "experts/entropy/" if has_experts else None,
        },
    }


def write_start(tracker: Any, config: Config, step: int, precision: Precision, grid: Grid) -> None:
    """Give the TensorBoard tracker the layout of its charts, the config and the hyperparameters."""
    writer = tracker.writer
    sections = {
        section: {title: ["Multiline", [tags]] for title, tags in charts.items() if tags}
        for section, charts in _layout(config, precision, grid).items()
    }
    writer.add_custom_scalars({section: charts for section, charts in sections.items() if charts})
    tracker.log({"config": _verbatim(dump_config(config))}, step)
    scores = list(config.scores)
    final = [f"test/{name}/{score}" for name in config.data.test for score in scores]
    final += [f"valid/{scores[0]}", "valid/loss"]
    # Not `add_hparams`, which would start a second run beside this one.
    for summary in hparams(hyperparameters(config), dict.fromkeys(final, 0)):
        writer.file_writer.add_summary(summary, step)


def write_change(tracker: Any, settings: str, step: int) -> None:
    """Show in TensorBoard the settings that change at this step, without any secrets."""
    tracker.log({"changes": _verbatim(without_secrets(settings))}, step)


def write_recovery(tracker: Any, recovery: Recovery, step: int) -> None:
    """Show a recovery in TensorBoard: its fault as text, and a series of its own that is a dot above the loss."""
    tracker.log({"recoveries": _verbatim(without_secrets(recovery.fault))}, step)
    if step:
        tracker.log({f"recovery/{recovery.number}": _MARK_HEIGHT * recovery.loss}, step)


def write_samples(tracker: Any, samples: Samples, step: int) -> None:
    """Show a validation's sample answers and attention maps in TensorBoard."""
    if samples.answers:
        tracker.log({"valid/samples": _verbatim(samples.answers)}, step)
    pictures = {f"attention/{kind}": draw(attention)[None] for kind, attention in samples.attention.items()}
    tracker.log_images(pictures, step, dataformats="NHWC")


def write_training_samples(tracker: Any, text: str, step: int) -> None:
    """Show in TensorBoard some of the samples that a step has learnt from."""
    tracker.log({"train/samples": _verbatim(text)}, step)


def _verbatim(text: str) -> str:
    """Indent the text, since TensorBoard renders Markdown, in which an indented block stays as it is."""
    return textwrap.indent(text, "    ")
