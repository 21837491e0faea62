"""The arguments of `submit` as one run, or as a sweep of runs that share their prepared data."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from manyheads.config.loading import load_config
from manyheads.config.schema import Config
from manyheads.errors import UserError


class Runs(NamedTuple):
    folder: Path  # holds the scripts and logs: the run's own, or the one around a sweep's runs
    configs: list[Config]

    @property
    def is_sweep(self) -> bool:
        return self.configs[0].run_dir != self.folder


def plan_runs(arguments: Sequence[str], sweeps: Sequence[str]) -> Runs:
    names = [arguments[0], *(word for word in arguments[1:] if "=" not in word)]
    overrides = [word for word in arguments[1:] if "=" in word]
    first = load_config(names[0], overrides)
    if len(names) == 1 and not sweeps:
        return Runs(first.run_dir, [first])

    configs: dict[str, Config] = {}
    for name, *settings in product(names, *map(_settings, sweeps)):
        parts = [Path(name).stem] * (len(names) > 1) + settings
        label = re.sub(r"[^\w.=+-]", "_", "+".join(parts))
        if label in (*configs, "data", "logs", "slurm"):
            raise UserError(f"two things in {first.run_dir} would be called {label}: rename a config, or drop a value")
        places = [f"run_dir={first.run_dir / label}", f"data.dir={first.data_dir}"]
        configs[label] = load_config(name, [*overrides, *settings, *places])
    _check_data_is_shared(list(configs.values()))
    return Runs(first.run_dir, list(configs.values()))


def _settings(sweep: str) -> list[str]:
    key, _, values = sweep.partition("=")
    if not values or key in ("run_dir", "data.dir"):
        raise UserError(f"--sweep takes a setting and its values, such as optimizer.lr=0.001,0.002, not {sweep!r}")
    return [f"{key}={value}" for value in re.split(r",(?![^\[]*\])", values)]  # not at a comma inside [...]


def _check_data_is_shared(configs: list[Config]) -> None:
    def data_settings(config: Config) -> dict[str, object]:
        settings = {f"data.{key}": value for key, value in config.data if key != "test"}
        return settings | {"train.init_from": config.train.init_from}  # it brings the tokenizer

    for config in configs:
        for key, value in data_settings(config).items():
            if value != data_settings(configs[0])[key]:
                raise UserError(f"the runs of a sweep share one prepared data set, so they cannot differ in {key}")
