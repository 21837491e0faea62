"""Holding a model to a list of what an export or a surgery supports. A new key is refused until it is listed."""

import json
from collections.abc import Container, Mapping
from typing import Any

from manyheads.config.choice import PositionsChoice
from manyheads.config.model import ModelConfig
from manyheads.config.policy import policies_of


class _Anything:
    """A container that has every value."""

    def __contains__(self, value: object) -> bool:
        return True


ANY: Container = _Anything()


def unsupported_keys(model: ModelConfig, supported: Mapping[str, Container]) -> list[str]:
    """Return a phrase for each key whose value is not among those supported for it.

    A key that is not listed must have its default, unless a trained model's outputs do not depend on it.
    """
    values = model.model_dump(mode="json")
    defaults = ModelConfig().model_dump(mode="json")
    found = []
    for key, policy in policies_of(ModelConfig).items():
        allowed: Any = supported.get(key, [defaults[key]])
        if not policy.only_in_training and values[key] not in allowed:
            found.append(f"model.{key}={shown(values[key])} (it takes {' or '.join(map(shown, allowed))})")
    return found


def shown(value: object) -> str:
    """Return a value as a config would have it. A choice with settings is shown by its name."""
    if isinstance(value, dict) and "name" in value:
        return value["name"]
    return value if isinstance(value, str) else json.dumps(value)


def with_plain_rotary(model: ModelConfig) -> Any:
    """Return the model without its rotary positions' base, for a list that supports any base and no other setting."""
    positions = model.positions
    if positions.name != "rotary" or positions.settings.model_dump(exclude_defaults=True).keys() - {"base"}:
        return model
    return model.model_copy(update={"positions": PositionsChoice(name="rotary")})
