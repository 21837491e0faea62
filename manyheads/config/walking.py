"""Going through a config's plain values beside its schema, so that each value is met with its key's policy."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from manyheads.config.choice import SeamChoice
from manyheads.config.policy import Policy, policies_of, types_in
from manyheads.config.schema import Config


class Slot(NamedTuple):
    """A place in a config."""

    key: str  # dotted, such as `data.train.0.source`
    annotation: Any
    policy: Policy

    def child(self, name: str | int, siblings: Any = None) -> "Slot":
        """Return the slot of an item or a key of this one. `siblings` is the mapping that has that key."""
        key = f"{self.key}.{name}" if self.key else str(name)
        if isinstance(name, int):
            return Slot(key, self.annotation, self.policy)
        if get_origin(self.annotation) is dict:  # the user chooses its names
            return Slot(key, get_args(self.annotation)[1], self.policy)
        for section in self._sections(siblings):
            if name in section.model_fields:
                policy = policies_of(section)[name].within(self.policy)
                return Slot(key, section.model_fields[name].annotation, policy)
        return Slot(key, Any, Policy().within(self.policy))

    def _sections(self, values: Any) -> Iterator[type[BaseModel]]:
        """Yield the sections that a mapping here may be, and then the settings of a built-in class that it names."""
        yield from _sections_in(self.annotation)
        choice = self.seam_choice
        name = values.get("name") if isinstance(values, dict) else None
        if choice and isinstance(name, str) and name in choice.seam.built_in:
            yield choice.seam.find(name).Settings

    @property
    def seam_choice(self) -> type[SeamChoice] | None:
        """The kind of choice that this slot holds, if it chooses a class at a seam."""
        return next((each for each in _sections_in(self.annotation) if issubclass(each, SeamChoice)), None)

    @property
    def may_be_a_name(self) -> bool:
        """Whether a name alone may stand here for a mapping of that name and some settings."""
        return any(each.model_config.get("extra") == "allow" for each in _sections_in(self.annotation))


WHOLE_CONFIG = Slot("", Config, Policy())


@cache
def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    return [each for each in types_in(annotation) if isinstance(each, type) and issubclass(each, BaseModel)]


def slot_at(key: str) -> Slot:
    """Return the slot of a dotted key, as a user types it before an equals sign."""
    slot = WHOLE_CONFIG
    for part in key.split("."):
        is_index = part.isdigit() and get_origin(slot.annotation) is not dict
        slot = slot.child(int(part) if is_index else part)
    return slot


def with_texts(value: Any, change: Callable[[Slot, str], str], slot: Slot = WHOLE_CONFIG) -> Any:
    """Return the values with each text replaced by `change` of its slot and itself."""
    if isinstance(value, dict):
        return {name: with_texts(item, change, slot.child(str(name), value)) for name, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change, slot.child(number)) for number, item in enumerate(value)]
    if isinstance(value, str):
        return change(slot, value)
    return value


def leaves(value: Any, slot: Slot = WHOLE_CONFIG) -> Iterator[tuple[Slot, Any]]:
    """Yield each value that is no mapping, with its slot. A name at a seam counts as a mapping of that `name`."""
    if isinstance(value, str) and slot.seam_choice:
        value = {"name": value}
    if not isinstance(value, dict):
        yield slot, value
        return
    for name, item in value.items():
        yield from leaves(item, slot.child(name, value))
