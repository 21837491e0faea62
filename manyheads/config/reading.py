"""YAML text to a typed section, with errors that name the file and line, or the key."""

import difflib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from manyheads.config.limits import MOST_ALIASED_CHARACTERS, MOST_YAML_BYTES, MOST_YAML_DEPTH
from manyheads.errors import UserError
from manyheads.wording import shortened

Model = TypeVar("Model", bound=BaseModel)
NULLS = ("null", "~", "")
_INDEX = "0"
_NAME = "NAME"
_MOST_PROBLEMS = 20  # in one message


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to type: YAML itself reads Norwegian `no` as false."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = 0
        self._aliased = 0  # characters that aliases have stood for so far

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Read a node within the limits. An alias counts as all that it stands for, which can be billions of values."""
        event = self.peek_event()
        self._depth += 1
        self._check(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._count(node, self._depth, event.start_mark)
        self._depth -= 1
        return node

    def _count(self, node: Any, depth: int, mark: Any) -> None:
        """Add the size of what an alias stands for, and check the limits on the way."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._aliased += 4 + (len(node.value) if is_scalar else 0)  # with what would stand between values
        self._check(depth, mark)
        if is_scalar:
            return
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            self._count(child, depth + 1, mark)

    def _check(self, depth: int, mark: Any) -> None:
        """Refuse a file that is nested too deeply, or whose aliases stand for too much."""
        if depth > MOST_YAML_DEPTH:
            problem = f"values are nested deeper than the limit of {MOST_YAML_DEPTH}"
        elif self._aliased > MOST_ALIASED_CHARACTERS:
            problem = f"its aliases stand for more than the limit of {MOST_ALIASED_CHARACTERS:,} characters"
        else:
            return
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

    def construct_scalar(self, node: Any) -> Any:
        """Return a scalar as its text, or None for an unquoted null."""
        return None if node.style is None and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        """Return a mapping, and refuse one that has a key twice."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Return YAML's values with every scalar as text. An error names `origin` and the line."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping that a YAML file holds, with every scalar as text."""
    try:
        with path.open("rb") as file:
            text = file.read(MOST_YAML_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MOST_YAML_BYTES:
        raise UserError(f"{path} is over the limit of {MOST_YAML_BYTES >> 20} MiB for a config")
    content = parse_yaml(text, path) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    return content


def validate(schema: type[Model], values: dict[str, Any], origin: object) -> Model:
    """Return the values as an instance of `schema`, or raise one `UserError` that names each wrong key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # A misspelt key also shows as a missing one: the misspelling comes first.
        found = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        for problem in found[:_MOST_PROBLEMS]:
            key, text = _explain(schema, problem)
            problems.setdefault(key, text)
        raise UserError(f"{origin}: " + "; ".join(problems.values())) from None


def _explain(schema: type[BaseModel], problem: Any) -> tuple[str, str]:
    """Return the dotted key of one of pydantic's problems, and a sentence about it for the user."""
    # Besides keys and list indices, pydantic's location holds the names of a union's members.
    path = [str(part) for part in problem["loc"] if not str(part).startswith(("<", "[", "constrained-", "literal["))]
    key = ".".join(path)
    field = schema.model_fields.get(path[0]) if path else None
    given = "***" if field and not field.repr else shortened(repr(problem["input"]), 200)  # it may hold a secret
    match problem["type"]:
        case "extra_forbidden":
            return key, f"unknown key {key}{_suggestion(schema, path)}"
        case "missing":
            return key, f"{key} is missing"
        case "value_error":
            return key, str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            return key, f"{key} must be a mapping of keys to values, not {given}"
        case "less_than_equal" if problem["ctx"]["le"] > 1000:
            return key, f"{key}={given} is over the limit of {problem['ctx']['le']:,.0f}"
    return key, f"{key}={given}: {problem['msg'][0].lower()}{problem['msg'][1:]}"


def _suggestion(schema: type[BaseModel], path: list[str]) -> str:
    """Return a "did you mean" for an unknown key, or nothing if none is near.

    It offers only a key that can be typed as it is. One deep in another section is no help.
    """
    keys = [_as_typed(key, path) for key in dict.fromkeys(known_keys(schema))]
    keys = [key for key in keys if key.count(".") <= (len(path) + 1 if key.startswith(f"{path[0]}.") else 1)]
    misplaced = [key for key in keys if key.rpartition(".")[2] == path[-1]]
    nearest = difflib.get_close_matches(".".join(path), misplaced or keys, n=1, cutoff=0 if misplaced else 0.5)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def _as_typed(key: str, path: list[str]) -> str:
    """Return a key of the schema with the user's own indices and names, as far as `path` goes the same way."""
    parts = key.split(".")
    for place, (part, typed) in enumerate(zip(parts, path[:-1], strict=False)):
        if part not in (typed, _NAME) and not (part == _INDEX and typed.isdigit()):
            break
        parts[place] = typed
    return ".".join(parts)


def known_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """Yield a schema's dotted keys. `0` stands for an index into a list, and `NAME` for a name of any choice."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            if not field.exclude:
                yield prefix + name
                yield from known_keys(field.annotation, f"{prefix}{name}.")
    step = {list: f"{_INDEX}.", tuple: f"{_INDEX}.", dict: f"{_NAME}."}.get(get_origin(annotation), "")
    for argument in get_args(annotation):
        yield from known_keys(argument, prefix + step)
