"""The arguments of `submit` as one run, or as a sweep of runs that share their prepared data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, RootModel

from manyheads.checkpoint.run_config import load_run_config
from manyheads.config.data import DataConfig
from manyheads.config.loading import shipped_folder
from manyheads.config.policy import keys_with
from manyheads.config.reading import read_yaml, validate
from manyheads.config.schema import Config
from manyheads.config.section import FileName
from manyheads.errors import UserError
from manyheads.fitting.fitter import Fitter

_SweepFile = RootModel[Annotated[dict[FileName, list[str]], Field(min_length=1)]]


class Runs(NamedTuple):
    """What one submission trains: a single run, or the runs of a sweep."""

    folder: Path  # holds the scripts and logs: the run's own, or the one around a sweep's runs
    configs: list[Config]

    @property
    def is_sweep(self) -> bool:
        """Whether the runs have folders of their own, within `folder`."""
        return any(config.run_dir != self.folder for config in self.configs)


def plan_runs(arguments: Sequence[str], sweeps: Sequence[str], change: bool, fitter: Fitter) -> Runs:
    """Return the runs that `submit`'s arguments ask for: one for each config and each combination of swept values.

    `arguments` are the names of configs, and `key=value` overrides for all of them.
    """
    names = [arguments[0], *(word for word in arguments[1:] if "=" not in word)]
    overrides = [word for word in arguments[1:] if "=" in word]
    is_sweep = len(names) > 1 or bool(sweeps)
    first = load_run_config(names[0], overrides, change, replace(fitter, is_quiet=is_sweep))
    if not is_sweep:
        return Runs(first.run_dir, [first])

    configs: dict[str, Config] = {}
    for name, variants in product(names, product(*map(_variants, sweeps))):
        parts = [Path(name).stem] if len(names) > 1 else []
        parts += [label for label, _ in variants]
        settings = [setting for _, changes in variants for setting in changes]
        label = re.sub(r"[^\w.=+-]|^\.", "_", "+".join(parts))
        if label in (*configs, "data", "logs", "slurm"):
            raise UserError(f"two things in {first.run_dir} would be called {label}: rename a config, or drop a value")
        places = [f"run_dir={first.run_dir / label}", f"data.dir={first.data_dir}"]
        configs[label] = load_run_config(name, [*overrides, *settings, *places], change, fitter)
    _check_data_is_shared(list(configs.values()))
    return Runs(first.run_dir, list(configs.values()))


def _variants(sweep: str) -> list[tuple[str, list[str]]]:
    """Return the label and the overrides of each variant that one `--sweep` names.

    It is `key=a,b`, or a file or shipped sweep of `label: [overrides]`.
    """
    key, _, values = sweep.partition("=")
    if values and key not in ("run_dir", "data.dir"):
        settings = [f"{key}={value}" for value in re.split(r",(?![^\[]*\])", values)]  # not at a comma inside [...]
        return [(setting, [setting]) for setting in settings]
    for path in (Path(sweep), shipped_folder("configs") / "sweeps" / f"{sweep}.yaml"):
        if path.is_file():
            return list(validate(_SweepFile, read_yaml(path), path).root.items())
    raise UserError(
        f"--sweep takes a setting and its values, such as optimizer.lr=0.001,0.002, or a sweep file; not {sweep!r}"
    )


def _check_data_is_shared(configs: list[Config]) -> None:
    """Refuse a sweep whose runs differ in a setting that decides the prepared data."""
    may_differ = {"test", *keys_with(DataConfig, applied_in_loading=True)}

    def data_settings(config: Config) -> dict[str, object]:
        settings = {f"data.{key}": value for key, value in config.data if key not in may_differ}
        settings["phases"] = [phase.data.train for phase in config.phases if phase.data.train]
        return settings | {"train.init_from": config.train.init_from}  # it brings the tokenizer

    for config in configs:
        for key, value in data_settings(config).items():
            if value != data_settings(configs[0])[key]:
                raise UserError(f"the runs of a sweep share one prepared data set, so they cannot differ in {key}")
