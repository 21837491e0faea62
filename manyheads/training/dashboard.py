"""What TensorBoard gets besides scalars: a layout, the config, hyperparameters and samples."""

import textwrap
from typing import Any

from torch.utils.tensorboard.summary import hparams

from manyheads.config.run_record import dump_config
from manyheads.config.schema import Config
from manyheads.training.attention_maps import draw
from manyheads.training.trackers import hyperparameters
from manyheads.training.validation import Samples
from manyheads.wording import without_secrets

# Sections of charts, each of the tags that match a pattern.
_LAYOUT = {
    "1. Quality": {
        "Loss": "(train|valid)/loss$",
        "Perplexity": "(train|valid)/perplexity",
        "Accuracy": "train/accuracy",
        "Validation scores": "valid/(?!loss|perplexity)",
    },
    "2. Health": {
        "Learning rate": "train/lr",
        "Gradient norm": "train/grad_norm",
        "Skipped steps": "train/skipped",
        "Loss scale (fp16)": "train/loss_scale",
    },
    "3. Speed": {
        "Target tokens a second": "speed/tokens_per_second",
        "TFLOP/s": "speed/teraflops",
        "Utilisation": "speed/utilisation",
        "Seconds of a step": "time/",
        "Slowest rank": "speed/slowest_rank$",
        "Its lag": "speed/slowest_rank_lag",
        "Peak GiB by stage": "memory/",
    },
    "4. Layers": {"Gradient norms": "grad_norm/", "Update norms": "update_norm/"},
    "5. Experts": {
        "The fullest one's load": "experts/most_load/",
        "The emptiest one's load": "experts/least_load/",
        "The router's entropy": "experts/entropy/",
    },
}


def write_start(tracker: Any, config: Config, step: int) -> None:
    """Give the TensorBoard tracker the layout of its charts, the config and the hyperparameters."""
    writer = tracker.writer
    writer.add_custom_scalars(
        {
            section: {title: ["Multiline", [tags]] for title, tags in charts.items()}
            for section, charts in _LAYOUT.items()
        }
    )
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


def write_samples(tracker: Any, samples: Samples, step: int) -> None:
    """Show a validation's sample answers and attention maps in TensorBoard."""
    if samples.answers:
        tracker.log({"valid/samples": _verbatim(samples.answers)}, step)
    pictures = {f"attention/{kind}": draw(attention)[None] for kind, attention in samples.attention.items()}
    tracker.log_images(pictures, step, dataformats="NHWC")


def _verbatim(text: str) -> str:
    """Indent the text, since TensorBoard renders Markdown, in which an indented block stays as it is."""
    return textwrap.indent(text, "    ")
