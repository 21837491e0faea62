"""The values that were in effect before some keys existed. A run or a data folder from then keeps them."""

from collections.abc import Iterator
from typing import Any

from manyheads.config.policy import policies_of
from manyheads.config.schema import Config
from manyheads.config.section import Section


def former_values() -> Iterator[tuple[str, str, Any]]:
    """Yield the section and the name of each such key, with the value that was in effect."""
    for section, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            for key, policy in policies_of(type(field.default)).items():
                if policy.formerly is not None:
                    yield section, key, policy.formerly


def with_former_values(record: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a run's own config, with those of the keys that its release did not have."""
    completed = dict(record)
    for section, key, value in former_values():
        if isinstance(record.get(section), dict):
            completed[section] = {key: value} | completed[section]
    return completed
