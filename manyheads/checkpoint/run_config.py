"""The config that a command runs with, given what its run folder holds already.

A change by hand becomes a phase. So the run's own config.yaml always describes the whole run, and would repeat it.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from manyheads.checkpoint.fine_tuning import with_starting_model
from manyheads.checkpoint.length import LENGTH_KEYS, lengths_displaced, with_steps_as_timed, with_steps_of_epochs
from manyheads.checkpoint.run_folder import WITHOUT_WATCHERS, RunFolder, fixed_changes
from manyheads.config.corpora import FILE_KEYS
from manyheads.config.former_defaults import former_values
from manyheads.config.loading import (
    ConfigSources,
    Overrides,
    Source,
    earlier_releases,
    is_shipped,
    is_users,
    merged,
    origin_of,
    read_sources,
)
from manyheads.config.phases import PHASE_KEYS
from manyheads.config.reading import validate
from manyheads.config.run_record import is_record
from manyheads.config.schema import Config
from manyheads.config.section import AbsolutePath
from manyheads.errors import UserError
from manyheads.files import is_same_file
from manyheads.fitting.fitter import Fitter, gives_minutes, starts_from_nothing, with_defaults_of


class _Placed(BaseModel):
    """The one key of a config that must be known before its defaults are."""

    run_dir: AbsolutePath


def load_run_config(
    source: Source, overrides: Overrides = (), change: bool = False, fitter: Fitter | None = None
) -> Config:
    """Load a config, and reconcile it with the run that its folder holds.

    If the config leaves its settings to `train.minutes`, `fitter` chooses them: by default for this machine.

    In `parallel` and `train`, `model_fields_set` has only the keys that the user set, which the planner keeps.
    """
    reading = read_sources(source, overrides)
    chosen = reading.users_keys
    if starts_from_nothing(reading):
        reading = reading._replace(values=_fitted(reading.values, origin_of(source), fitter or Fitter()))
    config = with_steps_of_epochs(_with_one_length(_reconciled(reading, source, overrides, change), reading))
    config = config.with_pace(None)  # it may be from another run's record
    run = RunFolder(config.run_dir)
    if config.train.minutes and run.is_ours and run.has_weights:
        config = with_steps_as_timed(config, run.read_config(WITHOUT_WATCHERS), run.last_step())
    sections = {}
    for name in ("parallel", "train"):
        section = getattr(config, name)
        keys = {key for key, _ in section if f"{name}.{key}" in chosen}
        sections[name] = section.model_construct(keys, **dict(section))
    return config.model_copy(update=sections)


def _fitted(values: dict[str, Any], name: object, fitter: Fitter) -> dict[str, Any]:
    """Return the values over any fitted defaults, which are the run's own once it has weights."""
    run = RunFolder(validate(_Placed, values, name).run_dir)
    if not (run.is_ours and run.has_weights):
        return fitter.with_defaults(values, name) if gives_minutes(values) else values
    begun = run.read_config(WITHOUT_WATCHERS)
    if not (begun.train.fitted_minutes or gives_minutes(values)):  # a fitted run's file may give steps by now
        return values
    return with_defaults_of(begun.at(run.last_step() + 1), values, name)


def _with_one_length(config: Config, reading: ConfigSources) -> Config:
    """Return the config with one length: whichever of `steps`, `epochs` and `minutes` overrides the others.

    Two in one place are refused. Another run's record is repeated by its steps, however long they take here.
    """
    for path, keys in reading.keys_by_file.items():  # the overrides come first
        given = [key for key in LENGTH_KEYS if f"train.{key}" in keys and getattr(config.train, key)]
        if path and is_record(path):
            is_another_runs = not is_same_file(path.parent, config.run_dir)
            given = [key for key in given if not (key == "minutes" and is_another_runs)][:1]
        if given:
            return config.model_copy(update={"train": config.train.model_copy(update=lengths_displaced(given))})
    return config


def _keys_beside_the_start(reading: ConfigSources) -> set[str]:
    """Return the keys of the file or the overrides that give `train.init_from`, and of all that are laid over those."""
    users_keys: set[str] = set()
    for path, keys in reading.keys_by_file.items():  # the overrides first, and each file before those that it extends
        if is_users(path):
            users_keys |= keys
        if "train.init_from" in keys:
            break
    return users_keys


def _reconciled(reading: ConfigSources, source: Source, overrides: Overrides, change: bool) -> Config:
    """Return the config for the run that its folder holds, which keeps its settings where a default has changed."""
    name = origin_of(source)
    config = with_starting_model(reading.values, name, _keys_beside_the_start(reading))
    run = RunFolder(config.run_dir)
    if not (run.is_ours and run.has_weights):
        return config
    begun = run.read_config(WITHOUT_WATCHERS)
    step = run.last_step()

    def distance(candidate: Config) -> int:
        return len(list(fixed_changes(begun.at(step + 1), candidate.at(step + 1))))

    def read_again(as_fine_tune: bool | None = None, release: Path | None = None) -> Config:
        again = read_sources(source, overrides, as_fine_tune, release)
        return with_starting_model(_with_kept_values(again.values, begun), name)

    if distance(config):
        config = with_starting_model(_with_kept_values(reading.values, begun), name)
    if distance(config) and config.train.init_from:  # the run shows whether it began with fine-tuning's defaults
        config = min(config, read_again(as_fine_tune=True), read_again(as_fine_tune=False), key=distance)
    if distance(config) and any(path and is_shipped(path) for path in reading.keys_by_file):
        for release in earlier_releases():  # the run may have begun before a shipped config was changed
            with suppress(UserError):  # the user's keys may suit only today's
                config = min(config, read_again(release=release), key=distance)
    if begun.data.dir and not config.data.dir and not config.data_dir.exists():  # a branch may share one
        config = config.model_copy(update={"data": config.data.model_copy(update={"dir": begun.data.dir})})
    has_history = any(phase.after <= step for phase in (*begun.phases, *config.phases))
    return _continued(run, begun, config, step, change) if step and (change or has_history) else config


def _with_kept_values(values: dict[str, Any], begun: Config) -> dict[str, Any]:
    """Return the values with what was in effect for this run, for each later key that they leave to its default."""
    kept: dict[str, dict[str, Any]] = defaultdict(dict)
    for section, key, former in former_values():
        if getattr(getattr(begun, section), key) == former:
            kept[section][key] = former
    return merged(kept, values)


def _continued(run: RunFolder, begun: Config, wanted: Config, step: int, change: bool) -> Config:
    """Return a config with the run's past up to `step`, and what is wanted from there on.

    What differs becomes a phase if `change` is set, and is refused if not.
    """
    now = _changeable(begun.at(step + 1))
    coming = _changeable(wanted.at(step + 1))
    new = {}
    for name, section in coming.items():
        new[name] = {key: value for key, value in section.items() if value != now[name][key]}
    first = _changeable(begun)
    past = {phase.after: phase.model_dump(mode="json") for phase in begun.phases if phase.after <= step}
    if not change and _without_files(now["data"]["train"]) == _without_files(coming["data"]["train"]):
        holder = next((phase for phase in reversed(past.values()) if "train" in phase["data"]), first)
        holder["data"]["train"] = new["data"].pop("train", holder["data"]["train"])  # moved: their content is checked
    changes = [
        f"{name}.{key} was {now[name][key]} and is now {value}" for name in new for key, value in new[name].items()
    ]
    if changes and not change:
        raise run.refusal(changes)
    if changes:
        past[step] = merged(past.get(step, {"after": step}), new)
    phases = [*past.values(), *(phase.model_dump(mode="json") for phase in wanted.phases if phase.after > step)]
    return validate(Config, merged(wanted.model_dump(mode="json"), first) | {"phases": phases}, run.config_file)


def _changeable(config: Config) -> dict[str, Any]:
    """Return the values that a phase may change, by section."""
    return config.model_dump(mode="json", include=PHASE_KEYS)


def _without_files(corpora: list[dict]) -> list[dict]:
    """Return the corpora's entries without the keys that name their files."""
    return [{key: value for key, value in corpus.items() if key not in FILE_KEYS} for corpus in corpora]
