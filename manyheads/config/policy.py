"""What a config key is, beside its type: how a resumed run treats it, and whether it holds a path or a secret.

Each field states this once, where it is declared with `setting`. Whatever needs to know asks here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, cast, get_args

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

OnResume = Literal["fixed", "free", "phase"]


@dataclass(frozen=True)
class Policy:
    """The rules for one key. The defaults are the cautious ones, so a new key is fixed until it says otherwise."""

    on_resume: OnResume = "fixed"  # a change is refused, is allowed, or becomes a phase of the run
    by_content: bool = False  # it names files, which may move: their content is compared in place of the value
    is_path: bool = False  # relative to the file that gives it. This follows from the key's type
    is_secret: bool = False  # it may hold a password or a token, which nothing shows
    affects_data: bool = False  # prepared data records it, and serves no config with another value
    affects_vocabulary: bool = False  # the same, but only where the vocabulary is learnt
    applied_in_loading: bool = False  # a key of `data` in which runs that share their prepared data may differ
    free_in_fine_tune: bool = False  # a key of `model` that may differ from the model of `train.init_from`
    only_in_training: bool = False  # a key of `model` that a trained model's outputs do not depend on
    needs_task: bool = False  # only a task that lists it in `accepts` takes another value than the default
    formerly: object = None  # the value that was in effect before the key existed, if that is not its default

    def within(self, section: "Policy") -> "Policy":
        """Return this policy for a key inside `section`, whose rules for resuming and for secrets it inherits."""
        on_resume = self.on_resume if section.on_resume == "fixed" else section.on_resume
        by_content = self.by_content or section.by_content
        is_secret = self.is_secret or section.is_secret
        return replace(self, on_resume=on_resume, by_content=by_content, is_secret=is_secret)


class _Rules(TypedDict, total=False):
    """The fields of `Policy` that a key may be declared with."""

    on_resume: OnResume
    by_content: bool
    is_secret: bool
    affects_data: bool
    affects_vocabulary: bool
    applied_in_loading: bool
    free_in_fine_tune: bool
    only_in_training: bool
    needs_task: bool
    formerly: object


def setting(default: Any, description: str, **rules: Unpack[_Rules]) -> Any:
    """Declare a config field. The manual's reference shows its description. A default of `...` makes it required."""
    return Field(default, description=description, json_schema_extra=cast(dict, rules))


def policy_of(field: FieldInfo) -> Policy:
    """Return the policy that a field was declared with."""
    rules = cast(dict, field.json_schema_extra) or {}
    return Policy(is_path=Path in types_in(field.annotation), **rules)


@cache
def policies_of(section: type[BaseModel]) -> dict[str, Policy]:
    """Return the policy of each of a section's keys."""
    return {name: policy_of(field) for name, field in section.model_fields.items()}


def keys_with(section: type[BaseModel], **rules: object) -> set[str]:
    """Return the keys of a section whose policies have these values, as in `keys_with(DataConfig, is_path=True)`."""
    return {
        name
        for name, policy in policies_of(section).items()
        if all(getattr(policy, rule) == value for rule, value in rules.items())
    }


def types_in(annotation: Any) -> Iterator[Any]:
    """Yield a type and all that it is made of, such as the members of a union and the items of a list."""
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)
