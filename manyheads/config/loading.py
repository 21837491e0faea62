"""The one route to a config: `extends`, then the file, then `key=value`."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import isfunction
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from manyheads.config import seams
from manyheads.config.former_defaults import with_former_values
from manyheads.config.limits import MOST_EXTENDED_FILES, MOST_YAML_DEPTH
from manyheads.config.reading import NULLS, parse_yaml, read_yaml, validate
from manyheads.config.run_record import as_it_stands, is_record
from manyheads.config.schema import Config
from manyheads.config.section import is_address, with_home
from manyheads.config.walking import Slot, slot_at, with_texts
from manyheads.errors import UserError
from manyheads.wording import shortened

Source = str | Path | Mapping[str, Any]  # a file, the name of a shipped config, or what such a file would hold
Overrides = Sequence[str | tuple[str, Any]]  # as `key=value`, or from Python as a key and its value


class ConfigSources(NamedTuple):
    """A config's unchecked values, and who gave them."""

    values: dict[str, Any]
    keys_by_file: dict[Path | None, set[str]]  # as `section.key`. Overrides and a config from Python are under None

    @property
    def users_keys(self) -> set[str]:
        """The keys of the user's own files and overrides."""
        chosen: set[str] = set()
        for path, keys in self.keys_by_file.items():
            if is_users(path):
                chosen |= keys
        return chosen & section_keys(self.values)  # an override may have replaced a whole section


def shipped_folder(name: str) -> Path:
    """Return our folder `configs` or `slurm`, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def is_shipped(path: Path) -> bool:
    """Return whether this file is one of the configs that come with manyheads."""
    return path.resolve().parent == shipped_folder("configs").resolve()


def is_users(path: Path | None) -> bool:
    """Return whether the user chose the keys that this file gives. None stands for the overrides.

    A shipped config only suggests its values. A run's config.yaml has every key, whoever chose its value.
    """
    return path is None or not (is_shipped(path) or is_record(path))


def find_shipped(name: str, path: Path, folder: Path, kind: str) -> Path:
    """Return the file `path` if there is one, or else the YAML file called `name` in one of our own folders."""
    shipped = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if path.exists() and not path.is_dir():
        return path
    if name in shipped:
        return shipped[name]
    nearest = difflib.get_close_matches(name, shipped, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the shipped {kind}s are {', '.join(shipped)}"
    raise UserError(f"no {kind} file {path}, and no shipped {kind} of that name: {hint}")


def load_config(source: Source, overrides: Overrides = ()) -> Config:
    """Return the checked config of a file, a shipped name or a mapping, with these overrides."""
    return validate(Config, read_values(source, overrides), origin_of(source))


def origin_of(source: Source) -> object:
    """Return what a message calls this source."""
    return "the config" if isinstance(source, Mapping) else source


def read_values(source: Source, overrides: Overrides = ()) -> dict[str, Any]:
    """Return the values, unchecked. The modules that they name are imported."""
    return read_sources(source, overrides).values


def earlier_releases() -> list[Path]:
    """Return a file for each release whose shipped configs differ from today's, the newest first."""
    return sorted((shipped_folder("configs") / "earlier").glob("*.yaml"), reverse=True)


def read_sources(
    source: Source, overrides: Overrides = (), as_fine_tune: bool | None = None, release: Path | None = None
) -> ConfigSources:
    """Read the values as `read_values` does, and note which keys each file gave.

    A config that starts from a trained model gets fine-tuning's defaults if it has no recipe of its own.
    `as_fine_tune` overrules that, either way. With one of the `earlier_releases`, the shipped configs are that one's.
    """
    files = count()
    given_directly: set[str] = set()
    keys_by_file: dict[Path | None, set[str]] = {None: given_directly}

    def read_file(path: Path) -> dict[str, Any]:
        if next(files) > MOST_EXTENDED_FILES:
            raise UserError(f"with {path}, the config extends more than the limit of {MOST_EXTENDED_FILES} files")
        content = read_yaml(path)
        if release and is_shipped(path):
            content = merged(content, read_yaml(release).get(path.stem, {}))
        keys_by_file[path] = section_keys(content)
        if is_record(path):  # it has every key of the release that wrote it
            content = with_former_values(as_it_stands(content, path))
        return content

    if isinstance(source, Mapping):
        given_directly |= section_keys(source)
        values = _with_parents(_plain(source), Path(), (), read_file)
        name = "run"
    else:
        path = _find(str(source), Path())
        values = _read(path, (), read_file)
        name = path.stem
    values.setdefault("run_dir", f"runs/{name}")
    for override in overrides:
        key, value = _parsed(override) if isinstance(override, str) else _plain(override)
        given_directly |= section_keys({key: value})
        given_directly.add(".".join(key.split(".")[:2]))
        if (spelt_out := _spelt_out({key: value})) != {key: value}:
            values = merged(values, spelt_out)
        else:
            _set(values, key, value)
    if as_fine_tune is None:
        as_fine_tune = not _has_a_recipe(values, keys_by_file)
    _import_named_modules(values)
    if as_fine_tune and _starts_from_a_model(values):
        recipe = "lora.yaml" if values["train"].get("lora") else "fine-tune.yaml"
        values = merged(_read(shipped_folder("configs") / recipe, (), read_file), values)
    givers = [path for path, keys in keys_by_file.items() if "optimizer.lr" in keys]
    if "optimizer.lr" in section_keys(values) and all(
        path and is_shipped(path) and path.stem in ("fine-tune", "lora") for path in givers
    ):
        values = _with_the_rate_of_its_loss(values)
    return ConfigSources(values, keys_by_file)


def _with_the_rate_of_its_loss(values: dict[str, Any]) -> dict[str, Any]:
    """Return values that have fine-tuning's default rate, with the lower one that their loss may ask for."""
    name = next(iter(_names_at(values, "train.loss")), None)
    if name == "cross_entropy" or not (isinstance(name, str) and (name in seams.LOSSES.built_in or ":" in name)):
        return values
    rate = float(values["optimizer"]["lr"]) * seams.LOSSES.find(name).rate_scale
    return merged(values, {"optimizer": {"lr": f"{rate:g}"}})


def _starts_from_a_model(values: dict[str, Any]) -> bool:
    return "train.init_from" in section_keys(values) and bool(values["train"]["init_from"])


def _has_a_recipe(values: dict[str, Any], files: Iterable[Path | None]) -> bool:
    """Return whether a config extends a shipped one, or sets both its rate and its warm-up."""
    sets_both = {"optimizer.lr", "optimizer.warmup_steps"} <= section_keys(values)
    return sets_both or any(path and is_shipped(path) for path in files)


def section_keys(values: Mapping[str, Any]) -> set[str]:
    """Return the keys that these values give within their sections, as `section.key`."""
    return {f"{name}.{key}" for name, section in values.items() if isinstance(section, Mapping) for key in section}


def _plain(value: Any) -> Any:
    """Return Python's values as YAML would give them."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, type) or isfunction(value):
        return seams.name_of(value)
    return str(value) if isinstance(value, Path) else value


def _import_named_modules(values: dict[str, Any]) -> None:
    """Import the modules of `imports`, and those of the user's classes that the config chooses."""
    keys = [*seams.IN_CONFIG, seams.REWARDS.key, "data.train.ranked_by", "phases.data.train.ranked_by"]
    names = [name for key in keys for name in _names_at(values, key)]
    for module in filter(None, [*_names_at(values, "imports"), *map(seams.module_of, names)]):
        seams.import_module(str(module))


def _names_at(values: dict[str, Any], key: str) -> list:
    """Return the names that are chosen at a dotted key, in any of the lists on the way to it."""
    nodes: list = [values]
    for part in key.split("."):
        children = [node[part] for node in nodes if isinstance(node, dict) and part in node]
        nodes = [item for child in children for item in (child if isinstance(child, list) else [child])]
    return [node.get("name") if isinstance(node, dict) else node for node in nodes]


def _find(name: str, folder: Path) -> Path:
    """Return the config file of this name or path, as seen from `folder`."""
    return find_shipped(name, folder / with_home(name), shipped_folder("configs"), "config")


def _read(path: Path, children: tuple[Path, ...], read_file: Callable) -> dict[str, Any]:
    """Return a file's values over those that it extends. `children` are the files that led here."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    return _with_parents(read_file(path), path.parent, (*children, path.resolve()), read_file)


def _with_parents(
    values: dict[str, Any], folder: Path, children: tuple[Path, ...], read_file: Callable
) -> dict[str, Any]:
    """Return these values over those of the configs that they extend, with paths taken from `folder`."""
    values = with_texts(values, partial(_anchored, folder.absolute()))
    values = _spelt_out(values)
    parents = values.pop("extends", None) or []
    inherited: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        inherited = merged(inherited, _read(_find(str(parent), folder), children, read_file))
    return merged(inherited, values)


def _spelt_out(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with `parallel` and `optimizer` as mappings where they are one word.

    As words, they would replace those sections' other keys.
    """
    spelt_out = dict(values)
    if values.get("parallel") == "auto":
        spelt_out["parallel"] = {"auto": True}
    if isinstance(values.get("optimizer"), str):
        spelt_out["optimizer"] = {"name": values["optimizer"]}
    return spelt_out


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Return one config's values over another's. Sections merge key by key, and anything in them is replaced whole."""
    sections = [key for key, value in over.items() if isinstance(value, dict) and isinstance(under.get(key), dict)]
    return under | over | {key: under[key] | over[key] for key in sections}


def _anchored(folder: Path, slot: Slot, text: str) -> str:
    """Return a file's value, as an absolute path if it is a path. `run_dir` alone is left to the working directory."""
    if slot.policy.is_path and slot.key != "run_dir" and not is_address(text):
        return str(folder / with_home(text))
    return text


def _parsed(override: str) -> tuple[str, Any]:
    """Return the key and the value of a `key=value`. The value stays text, unless it is a list, a mapping or null."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"expected key=value, such as train.steps=1000, not {override!r}")
    is_yaml = text in NULLS or (text.startswith(("[", "{")) and not _is_odd_file_name(key, text))
    is_yaml = is_yaml and (key != "data.prompt" or text in NULLS)  # which has braces of its own
    return key, parse_yaml(text, shortened(override, 200)) if is_yaml else text


def _is_odd_file_name(key: str, text: str) -> bool:
    """Return whether a text that begins with a bracket is a path, such as `[old] corpus.txt`, and not YAML."""
    slot = slot_at(key)
    if not slot.policy.is_path or get_origin(slot.annotation) is list:
        return False
    is_download = key != "run_dir" and text.startswith("{") and text.endswith("}")
    return not is_download


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in the values, and make the mappings and lists on its way."""
    parts = key.split(".")
    if len(parts) > MOST_YAML_DEPTH:
        raise UserError(f"{shortened(key)} is nested deeper than the limit of {MOST_YAML_DEPTH}")
    node: Any = values
    for depth, (part, next_part) in enumerate(pairwise(parts), 1):
        slot = _slot(node, part, key)
        may_be_a_name = slot_at(".".join(parts[:depth])).may_be_a_name
        if may_be_a_name and isinstance(node[slot], str):  # a name alone is about to gain a setting
            node[slot] = [node[slot]] if next_part.isdigit() else {"name": node[slot]}
        elif not isinstance(node[slot], dict | list):
            node[slot] = [] if next_part.isdigit() and part != "test" else {}
        node = node[slot]
    node[_slot(node, parts[-1], key)] = value


def _slot(node: dict | list, part: str, key: str) -> Any:
    """Return the key or index of `part` in `node`, which gains an empty slot there if it has none."""
    if isinstance(node, dict):
        node.setdefault(part, None)
        return part
    if not part.isdigit() or int(part) > len(node):
        raise UserError(f"{key}: this is a list, so {part} must be an index from 0 to {len(node)}")
    if int(part) == len(node):
        node.append(None)
    return int(part)
