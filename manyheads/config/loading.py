"""The one route to a config: `extends`, then the file, then `key=value`."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from manyheads.config.reading import NULLS, parse_yaml, read_yaml, validate
from manyheads.config.schema import Config
from manyheads.config.section import is_address, with_home
from manyheads.errors import UserError

_PATH_KEYS = {"source", "target", "references", "path", "tokenizer", "dir", "init_from"}


def shipped_folder(name: str) -> Path:
    """`configs` or `slurm`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    return validate(Config, read_values(name, overrides), name)


def read_values(name: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    path = _find(str(name), Path())
    values = _read_with_parents(path, ())
    values.setdefault("run_dir", f"runs/{path.stem}")
    for override in overrides:
        _override(values, "parallel.auto=true" if override == "parallel=auto" else override)
    return values


def _find(name: str, folder: Path) -> Path:
    path = folder / with_home(name)
    shipped = {path.stem: path for path in sorted(shipped_folder("configs").glob("*.yaml"))}
    if path.is_file():
        return path
    if name in shipped:
        return shipped[name]
    nearest = difflib.get_close_matches(name, shipped, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the shipped configs are {', '.join(shipped)}"
    raise UserError(f"no config file {path}, and no shipped config of that name: {hint}")


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    values = _anchor_paths(read_yaml(path), path.parent.absolute())
    if values.get("parallel") == "auto":
        values["parallel"] = {"auto": True}
    parents = values.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merged(merged, _read_with_parents(_find(str(parent), path.parent), (*children, path.resolve())))
    return _merged(merged, values)


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. Below that, a corpus or a list is replaced whole."""
    sections = [key for key, value in over.items() if isinstance(value, dict) and isinstance(under.get(key), dict)]
    return under | over | {key: under[key] | over[key] for key in sections}


def _anchor_paths(value: Any, folder: Path, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _anchor_paths(item, folder, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchor_paths(item, folder, key) for item in value]
    if isinstance(value, str) and key in _PATH_KEYS and not is_address(value):
        return str(folder / with_home(value))
    return value


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"expected key=value, such as train.steps=1000, not {override!r}")
    *parents, last = key.split(".")
    node: Any = values
    for part, next_part in zip(parents, [*parents, last][1:], strict=True):
        slot = _slot(node, part, key)
        if not isinstance(node[slot], dict | list):
            node[slot] = [] if next_part.isdigit() and part != "test" else {}
        node = node[slot]
    is_path = last == "run_dir" or (last in _PATH_KEYS - {"references"} and text[:1] + text[-1:] != "{}")
    is_yaml = text in NULLS or (text.startswith(("[", "{")) and not is_path)
    node[_slot(node, last, key)] = parse_yaml(text, override) if is_yaml else text


def _slot(node: dict | list, part: str, key: str) -> Any:
    """The key or index of `part` in `node`, which gains an empty slot there if it has none."""
    if isinstance(node, dict):
        node.setdefault(part, None)
        return part
    if not part.isdigit() or int(part) > len(node):
        raise UserError(f"{key}: this is a list, so {part} must be an index from 0 to {len(node)}")
    if int(part) == len(node):
        node.append(None)
    return int(part)
