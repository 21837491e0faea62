"""A config to plan for a model of transformers of which only the config.json is at hand."""

from pathlib import Path

from manyheads.checkpoint.run_config import load_run_config
from manyheads.config.loading import Overrides, load_config
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.fitting.fitter import Fitter

_LONGEST = 2048  # tokens in an example, unless `data.max_length` says otherwise
_BATCH_TOKENS = 1 << 20


def load_config_to_plan(name: str, overrides: Overrides, fitter: Fitter) -> Config:
    """Return the config of this name, or else one that fine-tunes the model which a config.json describes."""
    path = Path(name) / "config.json" if Path(name, "config.json").is_file() else Path(name)
    if path.name != "config.json":
        return load_run_config(name, overrides, fitter=fitter)
    from manyheads.interop.families.base import task_with
    from manyheads.interop.from_transformers import read_config

    _, hf_config, head, labels, model = read_config(path, str(path.parent))
    vocab_size = hf_config.get("vocab_size")
    if not vocab_size:
        raise UserError(f"{path} has no vocab_size")
    data = {
        "vocab_size": vocab_size,
        "vocab_type": "huggingface",
        "max_length": min(_LONGEST, model.max_positions // 2),
    }
    values = {
        "extends": "fine-tune",
        "task": task_with(head),
        "run_dir": path.with_name("planned-run"),
        "model": model.model_dump(mode="json", exclude={"labels"}),
        "data": data | ({"labels": labels} if "Classification" in head else {}),
        "train": {"init_from": path.parent, "batch_tokens": _BATCH_TOKENS, "micro_batch_tokens": 2 * _LONGEST},
    }
    config = load_config(values, overrides)
    chosen = {str(override).partition("=")[0].removeprefix("train.") for override in overrides}
    config.train.model_fields_set.intersection_update(chosen)  # the planner keeps only what the user has set
    return config
