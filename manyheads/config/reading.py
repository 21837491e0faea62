"""YAML text to a typed section, with errors that name the file and line, or the key."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from manyheads.errors import UserError

Model = TypeVar("Model", bound=BaseModel)
NULLS = ("null", "~", "")


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to type: YAML itself reads Norwegian `no` as false."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = parse_yaml(path.read_bytes(), path) or {}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    return content


def validate(schema: type[Model], values: dict[str, Any], origin: object) -> Model:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # A misspelt key also shows as a missing one: the misspelling comes first.
        for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
            key, text = _explain(schema, problem)
            problems.setdefault(key, text)
        raise UserError(f"{origin}: " + "; ".join(problems.values())) from None


def _explain(schema: type[BaseModel], problem: Any) -> tuple[str, str]:
    # Besides keys and list indices, pydantic's location holds the names of a union's members.
    path = [str(part) for part in problem["loc"] if not str(part).startswith(("<", "[", "constrained-", "literal["))]
    key = ".".join(path)
    match problem["type"]:
        case "extra_forbidden":
            return key, f"unknown key {key}{_suggestion(schema, path)}"
        case "missing":
            return key, f"{key} is missing"
        case "value_error":
            return key, str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            return key, f"{key} must be a mapping of keys to values, not {problem['input']!r}"
    return key, f"{key}={problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}"


def _suggestion(schema: type[BaseModel], path: list[str]) -> str:
    keys = list(dict.fromkeys(known_keys(schema)))
    misplaced = [key for key in keys if key.rpartition(".")[2] == path[-1]]
    wanted = ".".join(part for part in path if not part.isdigit())
    nearest = difflib.get_close_matches(wanted, misplaced or keys, n=1, cutoff=0 if misplaced else 0.5)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def known_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys of a schema, without list indices and the names that users choose."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from known_keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from known_keys(argument, prefix)
