"""A config that starts from a trained model takes that model's shape."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from manyheads.checkpoint.model_folder import ModelFolder, fingerprint_at
from manyheads.checkpoint.retention import saved_progress
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder
from manyheads.config.choice import LossChoice, TaskChoice
from manyheads.config.data import DataConfig
from manyheads.config.loading import Overrides, Source, merged, origin_of, read_values
from manyheads.config.model import ModelConfig
from manyheads.config.policy import keys_with
from manyheads.config.reading import validate
from manyheads.config.resolved import ModelSpec
from manyheads.config.schema import Config
from manyheads.config.section import AbsolutePath
from manyheads.config.train import TrainConfig
from manyheads.errors import UserError

log = logging.getLogger(__name__)

_OF_EXPERTS = {"experts", "experts_per_token", "expert_every", "shared_experts"}  # free if the model has none yet


def with_starting_model(values: dict[str, Any], name: object, insisted: Collection[str] = ()) -> Config:
    """Validate a config's values, and fit them to the model that it starts from, if any. Errors cite `name`.

    With `train.init_from`, `model` is that model's but for a stack that it lacks and the keys that may differ.

    Its prefix and decoding are the defaults, if its task is the same. `insisted` has the keys that were given together
    with `train.init_from` or after it: one that the model cannot have is refused, where an inherited one gives way.
    """
    basics = validate(_Start, values, name)
    if basics.train.init_from is None:
        return validate(Config, values, name)
    run = RunFolder(basics.run_dir)
    if run.steps():  # the run no longer depends on where it started
        begun = run.read_config(WITHOUT_WATCHERS)
        if begun.train.init_from is None:
            return validate(Config, values, name)
        task = begun.task
        model = begun.resolved_model()
        decode = begun.decode
        data = begun.data.model_dump(include={"prefix", "prompt", "chat", "vocab_size", "vocab_type"})
        start = None
    else:
        start = ModelFolder.find(basics.train.init_from)
        card = start.card
        task = card.task
        model = card.model
        decode = card.decode
        data = card.model_dump(include={"prefix", "prompt", "chat", "vocab_size"})
        data["vocab_type"] = card.tokenizer.model_dump()

    depths = {f"{stack}_layers": getattr(model, f"{stack}_layers") for stack in basics.task.cls.stacks}
    if not any(depths.values()):
        raise UserError(f"train.init_from is a model for {task}, which has no layers that task={basics.task} could use")
    free = _free_keys(model, depths, has_begun=bool(run.steps()))
    wanted_model = values.get("model") or {}
    kept = _kept_values(model, depths, task, basics.task)
    defaults = {"decode": decode.model_dump(), "data": data} if task == basics.task else {}
    if task != basics.task:
        defaults["data"] = _for_another_task(basics.task, kept | wanted_model, data["vocab_type"])
    if start and _learns_from(values) != "targets":  # dropout would set the model apart from itself
        kept["dropout"] = 0.0
    if model.is_prompted and task == basics.task:  # the usual default may be more than half of its positions
        longest = card.max_length if start else begun.data.max_length
        defaults["data"]["max_length"] = min(longest or DataConfig().max_length, model.positions_a_side)
    values |= {section: settings | (values.get(section) or {}) for section, settings in defaults.items()}
    values["data"] = (values.get("data") or {}) | {key: data[key] for key in ("vocab_size", "vocab_type")}
    accepted = {key: value for key, value in wanted_model.items() if key in free or key not in kept}
    config = validate(Config, values | {"model": kept | accepted}, name)
    unused = [key for key in wanted_model if key not in accepted and not _is_same(wanted_model[key], kept[key])]
    if start:
        _report_unused_keys(unused, kept, insisted, name)
    if "add_characters" not in values["data"] and "teacher" in (config.train.loss.model_extra or {}):
        config = _with_key(config, "data", add_characters=False)  # it must have its teacher's vocabulary
    if config.train.always_learn is None and (config.train.freeze or config.train.lora):
        parts = _parts_lacking(start, config) if start else begun.train.always_learn
        config = _with_key(config, "train", always_learn=parts)
    if not start and config.train.init_from != begun.train.init_from and _is_same_start(config, begun):
        config = _with_key(config, "train", init_from=begun.train.init_from)  # it has been moved or copied
    return config


def _learns_from(values: dict[str, Any]) -> str:
    """Return what the config's loss learns from. A mistake in the loss is left for the whole config to name."""
    with suppress(ValidationError):
        return LossChoice.model_validate(values["train"].get("loss", {})).learns_from
    return "targets"


def _for_another_task(task: TaskChoice, model: dict[str, Any], tokenizer: object) -> dict[str, Any]:
    """Return the defaults of `data` for a model that takes up a new task: a prompt, if it is a language model."""
    is_language_model = str(model.get("encoder_layers")) == "0" and tokenizer == "huggingface"
    defaults = {"prompt": task.cls.default_prompt} if is_language_model and task.cls.default_prompt else {}
    longest = task.cls.defaults.get("data", {}).get("max_length", DataConfig().max_length)
    if is_language_model and task.cls.target_is_text and isinstance(model["max_positions"], int):
        defaults["max_length"] = min(longest, model["max_positions"] // 2)
    return defaults


def _free_keys(model: ModelSpec, depths: dict[str, int], has_begun: bool) -> set[str]:
    """Return the keys of `model` that a fine-tune may set. `depths` has the layers of each stack that its task uses."""
    free = keys_with(ModelConfig, free_in_fine_tune=True) | {
        key for key in ("encoder_layers", "decoder_layers") if not depths.get(key)
    }
    if has_begun or not model.experts:
        free |= _OF_EXPERTS
    if not model.positions.cls.has_a_row_for_each_place:
        free.add("max_positions")
    return free


def _kept_values(model: ModelSpec, depths: dict[str, int], old_task: TaskChoice, task: TaskChoice) -> dict[str, Any]:
    """Return the settings that a fine-tune for `task` takes from a model for `old_task`."""
    of_its_task = {"labels"}
    if old_task != task:
        of_its_task |= {"output_transform", *keys_with(ModelConfig, needs_task=True)}
    kept = model.model_dump(exclude={*of_its_task, *(key for key, depth in depths.items() if not depth)})
    kept |= {f"{stack}_layers": 0 for stack in task.cls.optional_stacks if not depths[f"{stack}_layers"]}
    if old_task != task and model.pooling == "first":  # BERT has a head for each task
        kept["output_transform"] = task.cls.head().berts_transform
    return kept


def _report_unused_keys(unused: list[str], kept: dict[str, Any], insisted: Collection[str], name: object) -> None:
    """Log the keys of `model` that give way to the starting model's values, or refuse if any was insisted on."""
    if refused := [key for key in unused if f"model.{key}" in insisted]:
        raise UserError(
            f"{name}: the model is that of train.init_from, which has "
            f"{', '.join(f'model.{key}={kept[key]}' for key in refused)}. Leave out {', '.join(refused)}"
        )
    if unused:
        log.info("The model of train.init_from takes the place of the config's %s", ", ".join(unused))


def _with_key(config: Config, section: str, **values: Any) -> Config:
    """Return a copy of the config with these values in one section. They are not validated."""
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _parts_lacking(start: ModelFolder, config: Config) -> tuple[str, ...]:
    """Return the parameters that the model lacks, such as a new router. Frozen, they would stay as they were drawn."""
    from manyheads.checkpoint.starting_weights import taken_over  # these bring in torch
    from manyheads.model.description import describe
    from manyheads.parallel.lora import is_factor

    labels = (len(start.card.labels) or 1) if config.task.cls.has_labels else 0  # the data has not shown them yet
    shapes = describe(config.resolved_model(labels), start.card.vocab_size).shapes
    lacking = shapes.keys() - taken_over(start, shapes, has_its_labels=True)
    return tuple(sorted(name for name in lacking if not is_factor(name)))


def _is_same_start(config: Config, begun: Config) -> bool:
    """Return whether `train.init_from` names the model that the run began from, wherever that now lies."""
    if not (config.train.init_from and begun.train.init_from):
        return False
    recorded = {progress.start for progress in saved_progress(RunFolder(config.run_dir)).values() if progress.start}
    fingerprint = fingerprint_at(config.train.init_from)
    if not fingerprint:
        return False
    if recorded:
        return fingerprint in recorded
    return fingerprint == fingerprint_at(begun.train.init_from)  # format 2 records none


def starting_tokenizer(train: TrainConfig, start: ModelFolder) -> Path:
    """Return the model's tokenizer; or a teacher's, if that is the same but for pieces that its fine-tuning added."""
    if path := (train.loss.model_extra or {}).get("teacher"):
        teacher = ModelFolder.find(Path(path))
        size = start.card.vocab_size
        is_larger = teacher.card.vocab_size > size and teacher.card.tokenizer == start.card.tokenizer
        if is_larger and teacher.tokenizer().ordinary_pieces()[:size] == start.tokenizer().ordinary_pieces():
            return teacher.tokenizer_file
    return start.tokenizer_file


def config_for_model(path: Path, source: Source, overrides: Overrides) -> Config:
    """Return a config for evaluating the model at `path`, which need not have been trained with `source`.

    Only the task, the imports, the data and the ways to decode and score are taken from `source`.
    """
    folder = ModelFolder.find(path)
    values = read_values(source, overrides)
    card = folder.card
    data = folder.card.model_dump(include={"source_lang", "target_lang", "context", "context_sides"})
    data["max_length"] = min(card.max_length or DataConfig().max_length, card.model.positions_a_side - card.context)
    values = {key: values[key] for key in values.keys() & {"task", "imports", "data", "decode", "score"}}
    start = {"run_dir": folder.path, "train": {"init_from": folder.path}}
    return with_starting_model(
        merged({"task": card.task.model_dump(), "data": data}, values) | start, origin_of(source)
    )


def _is_same(text: object, value: object) -> bool:
    """Return whether two values read the same as text, in any case."""
    return str(text).lower() == str(value).lower()


class _StartTrain(BaseModel):
    """The one key of `train` that `_Start` needs."""

    init_from: AbsolutePath | None = None


class _Start(BaseModel):
    """What has to be known of a config before the rest can be checked."""

    task: TaskChoice = TaskChoice()
    run_dir: AbsolutePath
    train: _StartTrain = _StartTrain()
    model: dict | None = None
    data: dict | None = None
    decode: dict | None = None
