"""The base of every part of the schema, and the types that the parts share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from manyheads.config import limits


def with_home(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises if ~name is no user)


def is_address(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"\w+://", value))


def with_quoted_credentials(address: str) -> str:
    """Return the address with no space or quotation mark in its credentials, which could not be hidden in a message."""
    credentials, mark, rest = address.rpartition("@")
    return credentials.replace(" ", "%20").replace('"', "%22") + mark + rest


def with_ending(address: str, ending: str) -> str:
    """Return the address with this added to its path, ahead of any query."""
    path, mark, query = address.partition("?")
    return f"{path.rstrip('/')}{ending}{mark}{query}"


def _not_an_address(value: Any) -> Any:
    if is_address(value):
        raise ValueError(
            f"{value} is an address, where a path is needed. A file to download is given as {{url, sha256, name}}, "
            "and object storage for prepared data as data.store"
        )
    return value


def as_list(value: Any) -> Any:
    """One item may stand for a list, and `null` for an empty one."""
    return [] if value is None else [value] if isinstance(value, str | dict) else value


Count = Annotated[int, Field(gt=0, le=limits.MOST_COUNT)]
CountOrZero = Annotated[int, Field(ge=0, le=limits.MOST_COUNT)]
Seed = Annotated[int, Field(ge=0)]
LayerCount = Annotated[int, Field(ge=0, le=limits.MOST_LAYERS)]
ExpertCount = Annotated[int, Field(ge=0, le=limits.MOST_EXPERTS)]
Width = Annotated[int, Field(gt=0, le=limits.MOST_WIDTH)]
Length = Annotated[int, Field(ge=2, le=limits.MOST_WIDTH)]
TokenCount = Annotated[int, Field(gt=0, le=limits.MOST_TOKENS)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
AbsolutePath = Annotated[
    Path, BeforeValidator(_not_an_address), AfterValidator(lambda path: with_home(path).absolute())
]


Item = TypeVar("Item")
OneOrMore = Annotated[tuple[Item, ...], BeforeValidator(as_list)]


class Section(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Typed settings, as the fields of a pydantic model. An unknown key is refused."""


Settings = Section  # its public name, for the settings of a user's class
